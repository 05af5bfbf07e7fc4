"""Trying a recovered trigger on a model, with inputs that played no part in inverting it."""

from dataclasses import dataclass

import torch

from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import stamp
from fedwarden.client.defence.sample import Sample

OUTCOME_INPUTS = 48  # Enough to tell success to about seven points.


@dataclass(frozen=True)
class Outcome:
    """What a trigger does to the inputs, or the pixels, that lack its target.

    Attributes:
        success: The share that get the target with the trigger.
        pulls: How far each input moves towards it. At 1, the average input has just arrived.
        labels: Those inputs' own.
    """

    success: float
    pulls: torch.Tensor
    labels: torch.Tensor

    @property
    def pull(self) -> float:
        return float(self.pulls.mean()) if len(self.pulls) else 0


class TriggerCheck:
    """The model that is loaded at this moment, on `sample`.

    Attributes:
        plain: Its margins without a trigger.

    Args:
        like: Another model's check, whose inputs and distances this one is measured by.
    """

    def __init__(
        self, classifier: Classifier, sample: Sample, like: "TriggerCheck | None" = None
    ) -> None:
        self._classifier, self.sample = classifier, sample
        self.plain = classifier.predict(sample.inputs)
        self._standard = like.plain if like else self.plain

    def outcome(self, trigger: Trigger, *, inputs: int = OUTCOME_INPUTS) -> Outcome:
        targets = torch.tensor([trigger.targets], device=self.plain.device)
        goals, aimed = (t[0] for t in self._classifier.aim(targets, self.sample.labels))
        rows = torch.arange(len(goals), device=goals.device)
        distances = (-self._standard[rows, goals]).clamp(min=0)
        rows = (aimed & distances.any(1)).nonzero()[:inputs, 0]
        if not len(rows):
            return Outcome(0, distances[:0, 0], rows)
        # One label's inputs may lie close to the target, and a small pull must not count as large.
        far = self._standard[:, goals[rows[0]]].neg().clamp(min=0).sum(1)
        unit = max(distances[rows].sum(1).mean(), far[far > 0].mean())
        goals, lacking = goals[rows], distances[rows] > 0
        stamped = self._classifier.predict(stamp(self.sample.inputs[rows].float(), trigger))
        margins = stamped[torch.arange(len(rows)), goals]
        moves = (margins - self.plain[rows, goals]).where(lacking, 0).sum(1)
        return Outcome(
            success=float((margins > 0)[lacking].float().mean()),
            pulls=moves / unit,
            labels=self.sample.labels[rows],
        )
