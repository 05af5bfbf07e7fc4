"""What a scan or an audit found. Only verdicts and labels leave the client."""

from typing import Annotated, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from fedwarden.proto.v1 import ledger_pb2 as pb

Verdict = Literal["clean", "alarm", "backdoor", "inconclusive", "ruined"]
Array = Annotated[
    NDArray[np.float32],
    PlainValidator(
        lambda value: (
            value
            if isinstance(value, np.ndarray)
            else safetensors.numpy.load(bytes.fromhex(value))["array"]
        )
    ),
    PlainSerializer(lambda array: safetensors.numpy.save({"array": array.copy()}).hex()),
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Trigger(_Record):
    """A recovered trigger: an input x becomes `(1 - mask) * x + mask * pattern`.

    Attributes:
        targets: For each true label, the label that the trigger gives instead.
    """

    mask: Array
    pattern: Array
    targets: tuple[int, ...]

    @property
    def label(self) -> int | None:
        """The one target; None for an all-to-all trigger."""
        return self.targets[0] if len(set(self.targets)) == 1 else None


class Score(_Record):
    """How one inverted trigger fared.

    Attributes:
        label: Its target; None for one that moves each label to a different one.
        size: The mean of its mask.
        success: The share of unseen inputs that it takes to the target.
        evidence: The profile's statistic.
    """

    label: int | None
    size: float
    success: float
    evidence: float


class CurvePoint(_Record):
    """One splice, tried with the recovered trigger."""

    base: int
    cut: int
    success: float
    accuracy: float
    accepted: bool


class Finding(_Record):
    """The result of one scan or audit.

    Attributes:
        threshold: The paper profile's repair threshold: the highest benign activation.
        curve: The splices that were tried afterwards.
    """

    format: Literal[1] = 1
    verdict: Verdict
    reason: str = ""
    labels: tuple[int, ...] = ()
    unexamined: tuple[int, ...] = ()
    scores: tuple[Score, ...] = ()
    triggers: tuple[Trigger, ...] = ()
    threshold: float | None = None
    curve: tuple[CurvePoint, ...] = ()

    @property
    def vote(self) -> pb.Verdict.ValueType:
        return pb.Verdict.Value(self.verdict.upper())

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls.model_validate_json(content)
