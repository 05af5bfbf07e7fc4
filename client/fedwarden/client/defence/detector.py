"""The interface that both profiles implement."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedwarden.client.defence.classifier import Classifier, Sample
from fedwarden.client.defence.findings import CurvePoint, Finding
from fedwarden.client.defence.trigger_check import TriggerCheck, can_judge, halves
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.common.config.settings import Defence

MIN_SAMPLE = 16
NOT_FINITE = Finding(verdict="inconclusive", reason="the model gives NaN or infinite outputs")
TOO_LITTLE_DATA = Finding(
    verdict="inconclusive",
    reason=f"this site lacks the data to judge: it needs {MIN_SAMPLE} examples or more, and "
    "several outside its commonest label",
)


class AuditContext:
    """What a detector works with: the model to load checkpoints into, and this site's data."""

    def __init__(self, adapter: ModelAdapter, classifier: Classifier) -> None:
        self.adapter, self.classifier = adapter, classifier
        self.enough = len(classifier.sample) >= MIN_SAMPLE
        self.fitting, self.judging = (
            halves(classifier.sample) if self.enough else (classifier.sample,) * 2
        )

    @property
    def examinable(self) -> list[int]:
        """The labels for which this site's data can invert and judge a trigger."""
        labels = range(self.classifier.labels if self.enough else 0)
        return [n for n in labels if can_judge(self.fitting, n) and can_judge(self.judging, n)]

    def check(self, model: Checkpoint, sample: Sample | None = None) -> TriggerCheck:
        self.adapter.load(model)
        return TriggerCheck(self.classifier, sample or self.judging)


class Detector(Protocol):
    """One profile. It sees models and this site's data, never a true trigger or who attacks."""

    def __init__(self, settings: Defence) -> None: ...

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        """The shallow scan: clean or alarm, from the weights alone."""

    def audit(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        accused: Sequence[int] = (),
    ) -> Finding:
        """The deep detection: backdoor, clean, ruined or inconclusive."""

    def splices(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        finding: Finding,
    ) -> list[CurvePoint]:
        """The splices tried against the finding's triggers, best first."""


def anomaly_index(values: ArrayLike) -> NDArray[np.float64]:
    """MPS equation 8, with its sign: distances from the median in robust standard deviations."""
    distances = np.asarray(values, float) - np.median(values)  # type: ignore[arg-type]
    spread = 1.4826 * np.median(np.abs(distances))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(distances == 0, 0, distances / spread)
