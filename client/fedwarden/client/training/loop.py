"""The default local training loop."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset

from fedwarden.common.config.settings import Training
from fedwarden.common.errors import SetupError


def pick_device(name: str) -> torch.device:
    """The device called `name`; "auto" is CUDA when present."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return (torch.ones(1, device=name) + 1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SetupError(f"cannot use device {name!r}: {error}. Try --device cpu.") from None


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


def fit(
    model: nn.Module,
    data: Dataset[Any],
    settings: Training,
    *,
    penalty: Callable[[], torch.Tensor] | None = None,
    after_step: Callable[[], None] | None = None,
) -> None:
    """Train `model` in place, on the device that it is on.

    Args:
        penalty: Added to each batch's loss.
        after_step: Called after each optimiser step.
    """
    size = len(data)  # type: ignore[arg-type]
    # BatchNorm cannot train on a last batch of one.
    lone = size > 1 and size % settings.batch_size == 1
    loader = DataLoader(data, settings.batch_size, shuffle=True, drop_last=lone)
    batches = (batch for _ in range(settings.epochs) for batch in loader)
    descend(model, batches, settings, penalty=penalty, after_step=after_step)


def descend(
    model: nn.Module,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    settings: Training,
    *,
    penalty: Callable[[], torch.Tensor] | None = None,
    after_step: Callable[[], None] | None = None,
    max_norm: float | None = None,
) -> None:
    """Take one SGD step on each batch, clipping the gradient to `max_norm` if there is one."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = parameters[0].device
    optimiser = torch.optim.SGD(
        parameters,
        settings.learning_rate,
        settings.momentum,
        weight_decay=settings.weight_decay,
        foreach=True,
    )
    model.train()
    for inputs, labels in batches:
        with torch.autocast(device.type, torch.bfloat16, settings.precision == "bfloat16"):
            outputs = model(inputs.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(outputs, labels.to(device, torch.long).flatten())
        optimiser.zero_grad()
        (loss + penalty() if penalty else loss).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimiser.step()
        if after_step:
            after_step()
