"""What the client's state machine needs from the side that holds the model and the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.defence.findings import CurvePoint, Finding, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Measurement, Quality
from fedwarden.common.config.charter import Charter
from fedwarden.proto.v1 import ledger_pb2 as pb


class TrainingError(Exception):
    """This site has no usable update for this round."""


@dataclass(frozen=True)
class Reference:
    """An earlier certified model. Round 0 is the starting model."""

    round: int
    model: Checkpoint
    audited: bool = False


class Learner(Protocol):
    """Computation on this site's data. References come newest first."""

    @property
    def samples(self) -> int: ...

    @property
    def rule(self) -> Callable[..., Any] | None:
        """The user's own screening rule, for a charter that asks for one."""

    @property
    def description(self) -> pb.Task: ...

    def follow(self, charter: Charter, height: int) -> None:
        """Take up the settings that are in force for the step at this height of the ledger."""

    def starting_model(self, *, reseed: bool) -> Checkpoint: ...

    def local_state(self) -> bytes:
        """The tensors that stay at this site, as the last `starting_model` or `train` left them."""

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

    def direction(
        self, model: Checkpoint, accused: Sequence[int], triggers: Sequence[Trigger]
    ) -> NDArray[np.float32]:
        """A change of unit length that would strengthen the backdoor on the `accused` labels."""

    def quality(self, model: Checkpoint) -> Quality: ...

    def measure(self, model: Checkpoint) -> dict[str, Measurement]: ...

    def pooled(self, states: Mapping[str, Sequence[int]]) -> dict[str, float]:
        """The figures that these totals of the sites' metric states give."""

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding: ...

    def audit(
        self, model: Checkpoint, references: Sequence[Reference], accused: Sequence[int]
    ) -> Finding:
        """`accused` are labels whose backdoor this model is meant to have unlearned."""

    def splices(
        self, model: Checkpoint, references: Sequence[Reference], finding: Finding
    ) -> list[CurvePoint]: ...
