"""The kinds of task whose loss and metrics fedwarden knows. A new kind is added to `KINDS`."""

from typing import Any, Protocol

from torch import nn

from fedwarden.client.model.quality import Quality
from fedwarden.client.training.classification import Classification
from fedwarden.client.training.loop import Loss
from fedwarden.common.errors import UnknownTaskError


class TaskKind(Protocol):
    """What one model's outputs and its data's targets mean."""

    def __init__(self, model: nn.Module, examples: Any) -> None:
        """Recognise the task from one batch of its examples.

        Raises:
            UnknownTaskError: It is not of this kind.
            SetupError: It is, but the data does not fit the model.
        """

    @property
    def labels(self) -> int | None:
        """How many rows the head has, if it has one for each label."""

    @property
    def batch_size(self) -> int:
        """How many examples to evaluate at a time."""

    @property
    def loss(self) -> Loss:
        """What the default loop minimises."""

    def quality(self, batch: Any) -> Quality:
        """The results of the model as it now is, in evaluation mode."""


KINDS: list[type[TaskKind]] = [Classification]


def recognise(model: nn.Module, examples: Any) -> TaskKind:
    """The first kind that the task is of."""
    reasons = []
    for kind in KINDS:
        try:
            return kind(model, examples)
        except UnknownTaskError as error:
            reasons.append(str(error))
    raise UnknownTaskError(", or ".join(reasons))
