"""Trying a recovered trigger on a model, with inputs that played no part in inverting it."""

import math
from dataclasses import dataclass

import torch

from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import stamp
from fedwarden.client.defence.sample import Sample

OUTCOME_INPUTS = 48  # Enough to tell success to about seven points.
REACH = 0.25  # The share of a mask that counts. A convolution carries a trigger only so far.


@dataclass(frozen=True)
class Outcome:
    """What a trigger does to the inputs, or the pixels, that lack its target.

    Attributes:
        success: The share that get the target with the trigger.
        pulls: How far each input moves towards it. At 1, the average input has just arrived.
        labels: Those inputs' own.
        pixels: Of a mask, those that were counted.
    """

    success: float
    pulls: torch.Tensor
    labels: torch.Tensor
    pixels: torch.Tensor | None = None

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
        self, classifier: Classifier, sample: Sample, like: TriggerCheck | None = None
    ) -> None:
        self._classifier, self.sample = classifier, sample
        self.plain = classifier.predict(sample.inputs)
        self._standard = like.plain if like else self.plain

    def outcome(
        self, trigger: Trigger, *, inputs: int = OUTCOME_INPUTS, pixels: torch.Tensor | None = None
    ) -> Outcome:
        """Of a mask it counts these `pixels`, or else those that the trigger moves most."""
        targets = torch.tensor([trigger.targets], device=self.plain.device)
        goals, aimed = (t[0] for t in self._classifier.aim(targets, self.sample.labels))
        rows = torch.arange(len(goals), device=goals.device)
        distances = (-self._standard[rows, goals]).clamp(min=0)
        rows = (aimed & distances.any(1)).nonzero()[:inputs, 0]
        if not len(rows):
            return Outcome(0, distances[:0, 0], rows)
        goals, lacking = goals[rows], distances[rows] > 0
        stamped = self._classifier.predict(stamp(self.sample.inputs[rows].float(), trigger))
        margins = stamped[torch.arange(len(rows)), goals]
        moves = (margins - self.plain[rows, goals]).where(lacking, 0)
        if pixels is None:
            usual = moves.sum(0) / lacking.sum(0).clamp(min=1)
            pixels = usual.topk(math.ceil(REACH * len(usual))).indices
        # One label's inputs may lie close to the target, and a small pull must not count as large.
        far = self._standard[:, goals[0]].neg().clamp(min=0)[:, pixels].sum(1)
        unit = distances[rows][:, pixels].sum(1).mean().maximum(far.sum() / far.count_nonzero())
        return Outcome(
            success=float((margins > 0)[:, pixels][lacking[:, pixels]].float().mean().nan_to_num()),
            pulls=moves[:, pixels].sum(1) / unit.nan_to_num(1),
            labels=self.sample.labels[rows],
            pixels=pixels,
        )
