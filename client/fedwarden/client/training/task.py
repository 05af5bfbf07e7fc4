"""What a user hands to fedwarden: a model and this site's data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.utils.data import DataLoader, Dataset


@dataclass(frozen=True)
class Task:
    """One site's part in a federation.

    Attributes:
        model: The same architecture at every site.
        data: A Dataset of any items, or a DataLoader. This site's weight in the average follows its
            number of examples.
        holdout: Data that is not trained on, used for metrics, scans and audits.
        train: `train(model, round_number)` changes `model` in place; rounds count from 1. The
            default loop follows the charter's settings.
        loss: `loss(model, batch)` returns a scalar, for the default loop. Without it, the loss is
            inferred from the model's outputs and the data's targets.
        collate: Makes a batch from a list of items.
        evaluate: `evaluate(model)` returns numbers or torchmetrics metrics, by name.
        local: Patterns, as in "*bn*" or "head", for the tensors that stay at this site.
        head: The name of the module that gives the logits, if it is not found by itself.
        layers: Module names from input to output, if the order of calls is not the one to splice.
        input_range: The lowest and highest input value, if the data does not show them.
        screen: `screen(updates, model, weights)` returns an object whose `kept` lists the updates
            to sum. It runs when the charter's screening rule is "custom", and must be the same
            deterministic function at every site.
    """

    model: nn.Module
    data: Dataset[Any] | DataLoader[Any] | Sequence[Any]
    holdout: Dataset[Any] | DataLoader[Any] | Sequence[Any] | None = None
    train: Callable[[Any, int], object] | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None
    local: Sequence[str] = ()
    _: KW_ONLY
    head: str | None = None
    layers: Sequence[str] | None = None
    input_range: tuple[float, float] | None = None
    screen: Callable[..., Any] | None = None
