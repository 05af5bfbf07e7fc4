"""The default local training loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedwarden.common.errors import SetupError
from fedwarden.common.settings import Training


def pick_device(name: str) -> torch.device:
    """The device called `name`; "auto" is CUDA when present."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise SetupError(f"cannot use device {name!r}: {error}. Try --device cpu.") from None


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
