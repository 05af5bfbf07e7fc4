"""What a user hands to fedwarden: a model and this site's data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn
    from torch.utils.data import Dataset


@dataclass(frozen=True)
class Task:
    """One site's part in a federation.

    Attributes:
        model: The same architecture at every site.
        data: Pairs of (input, label). This site's weight in the average follows its length.
        holdout: Data that is not trained on, used for metrics, scans and audits.
        train: `train(model, round_number)` changes `model` in place; rounds count from 1. The
            default is SGD with the charter's settings.
        head: The name of the module that gives the logits, if it is not found by itself.
        layers: Module names from input to output, if the order of calls is not the one to splice.
        input_range: The lowest and highest input value, if the data does not show them.
        screen: `screen(updates, model, weights)` returns an object whose `kept` lists the updates
            to sum. It runs when the charter's screening rule is "custom", and must be the same
            deterministic function at every site.
    """

    model: nn.Module
    data: Dataset[Any]
    holdout: Dataset[Any] | None = None
    train: Callable[[Any, int], object] | None = None
    head: str | None = None
    layers: Sequence[str] | None = None
    input_range: tuple[float, float] | None = None
    screen: Callable[..., Any] | None = None
