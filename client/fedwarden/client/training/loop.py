"""The default local training loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset

from fedwarden.client.training.classification import CrossEntropy
from fedwarden.common.config.settings import Training

Loss = Callable[[Any], torch.Tensor]  # From a batch, as a DataLoader gives it, to a scalar.


@contextmanager
def proximal(model: nn.Module, mu: float) -> Iterator[None]:
    """FedProx: pull each parameter towards its present value in every optimiser's steps."""
    anchors = {p: p.detach().clone() for p in model.parameters() if mu and p.requires_grad}

    @torch.no_grad()
    def pull(optimiser: torch.optim.Optimizer, *_: object) -> None:
        # A fused optimiser is handed gradients that a GradScaler has not unscaled yet.
        scaled = getattr(optimiser, "grad_scale", None)
        for parameter in (p for group in optimiser.param_groups for p in group["params"]):
            if parameter in anchors and parameter.grad is not None:
                strength = mu if scaled is None else mu * scaled
                parameter.grad += strength * (parameter - anchors[parameter])

    with register_optimizer_step_pre_hook(pull) if mu else nullcontext():
        yield


def fit(model: nn.Module, data: Dataset[Any], settings: Training, loss: Loss | None = None) -> None:
    """Train `model` in place, on the device that it is on. The default loss is cross-entropy."""
    size = len(data)  # type: ignore[arg-type]
    # BatchNorm cannot train on a last batch of one.
    ends_with_one = size > 1 and size % settings.batch_size == 1
    loader = DataLoader(data, settings.batch_size, shuffle=True, drop_last=ends_with_one)
    descend(model, (batch for _ in range(settings.epochs) for batch in loader), settings, loss)


def descend(
    model: nn.Module,
    batches: Iterable[Any],
    settings: Training,
    loss: Loss | None = None,
    max_norm: float | None = None,
) -> None:
    """Run SGD over the batches, clipping each gradient to `max_norm` if there is one."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device, loss = parameters[0].device, loss or CrossEntropy(model)
    optimiser = torch.optim.SGD(
        parameters,
        settings.learning_rate,
        settings.momentum,
        weight_decay=settings.weight_decay,
        foreach=True,
    )
    model.train()
    for batch in batches:
        with torch.autocast(device.type, torch.bfloat16, settings.precision == "bfloat16"):
            value = loss(batch)
        optimiser.zero_grad()
        value.backward()
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimiser.step()
