"""What the client's state machine needs from the side that holds the model and the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.common.config.charter import Charter


class TrainingError(Exception):
    """This site has no usable update for this round."""


@dataclass(frozen=True)
class Reference:
    """An earlier certified model. Round 0 is the starting model."""

    round: int
    model: Checkpoint
    audited: bool = False


@dataclass(frozen=True)
class Quality:
    """A model's results on some of this site's data."""

    correct: int = 0
    examples: int = 0
    loss: float = 0.0  # Summed over the examples.


class Learner(Protocol):
    """Computation on this site's data. References come newest first."""

    @property
    def samples(self) -> int: ...

    @property
    def rule(self) -> Callable[..., Any] | None:
        """The user's own screening rule, for a charter that asks for one."""

    def follow(self, charter: Charter) -> None:
        """Take up the settings that are in force."""

    def starting_model(self, *, reseed: bool) -> Checkpoint: ...

    def train(
        self, model: Checkpoint, round_number: int, attempt: int, triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]: ...

    def unlearn(
        self,
        model: Checkpoint,
        round_number: int,
        accused: Sequence[int],
        triggers: Sequence[Trigger],
    ) -> NDArray[np.float32]: ...

    def quality(self, model: Checkpoint) -> Quality: ...

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding: ...

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int]
    ) -> Finding:
        """`accused` are labels whose backdoor this model is meant to have unlearned."""

    def splices(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]: ...
