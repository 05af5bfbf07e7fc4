"""The default local training loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedwarden.client.training.batches import to_device
from fedwarden.client.training.classification import CrossEntropy
from fedwarden.client.training.sources import Source, Step
from fedwarden.common.config.settings import Training

Loss = Callable[[Any], torch.Tensor]  # From a batch on the model's device to a scalar.
ADAM_BETA_2 = 0.999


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


def fit(model: nn.Module, data: Any, settings: Training, loss: Loss | None = None) -> None:
    """Train `model` in place for a round, on the device that it is on.

    Args:
        data: A `Source`, or what one is made from.
        loss: By default, cross-entropy on pairs of inputs and label numbers.
    """
    source = data if isinstance(data, Source) else Source(data)
    descend(model, source.for_training(settings), settings, loss or CrossEntropy(model))


def descend(
    model: nn.Module,
    steps: Iterable[Step],
    settings: Training,
    loss: Loss,
    max_norm: float | None = None,
) -> None:
    """Take the steps with a fresh optimiser, clipping each gradient to any `max_norm`."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device, optimiser = parameters[0].device, _optimiser(parameters, settings)
    model.train()
    for step in steps:
        optimiser.zero_grad()
        for batch, size in step:
            with torch.autocast(device.type, torch.bfloat16, settings.precision == "bfloat16"):
                value = loss(to_device(batch, device))
            (value if len(step) == 1 else value * size / sum(p.size for p in step)).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimiser.step()


def _optimiser(parameters: list[nn.Parameter], settings: Training) -> torch.optim.Optimizer:
    rate, momentum, decay = settings.learning_rate, settings.momentum, settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, momentum, weight_decay=decay, foreach=True)
    adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, rate, (momentum, ADAM_BETA_2), weight_decay=decay, foreach=True)
