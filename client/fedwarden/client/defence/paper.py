"""MPS as published (Xu et al., Computer Science 51(11A), 2024, section 3).

Two departures. The mask and pattern are optimised through a sigmoid and a tanh with Adam, since the
paper gives neither bounds nor a learning rate. Activations are read at the head's input, which is
what its `model[:-2]` comes to in any architecture.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fedwarden.client.defence.context import TOO_LITTLE_DATA, AuditContext
from fedwarden.client.defence.detector import NOT_FINITE, Detector
from fedwarden.client.defence.findings import CurvePoint, Finding, Score, Trigger
from fedwarden.client.defence.inversion import Recipe, invert, stamp
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.config.settings import Defence, Paper
from fedwarden.common.screening.result import MAD_TO_DEVIATION

# Section 4.1.2: the radius for each width of the last hidden layer.
WIDTHS, RADII = (2048, 4096, 8192, 16384), (5, 6, 8, 10)
INPUTS = 64  # Over which a trigger's activation is averaged.


def anomaly_index(values: ArrayLike) -> NDArray[np.float64]:
    """Equation 8, with its sign: distances from the median in robust standard deviations."""
    distances = np.asarray(values, float) - np.median(values)  # type: ignore[arg-type]
    spread = MAD_TO_DEVIATION * np.median(np.abs(distances))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.where(distances == 0, 0, distances / spread))


def weight_change(before: Checkpoint, after: Checkpoint) -> NDArray[np.float64]:
    """The change in each label's total weight, the L1 norm of its row in the head."""
    old, new = before.head, after.head
    assert old is not None
    assert new is not None
    return np.asarray(np.abs(new).sum(1, dtype=float) - np.abs(old).sum(1, dtype=float))


def recipe(settings: Paper, context: AuditContext) -> Recipe:
    return Recipe(
        iterations=settings.steps,
        learning_rate=settings.learning_rate,
        mask_weight=settings.mask_weight * math.prod(context.classifier.mask_shape),
        mask_start=settings.mask_start,
        anneal=False,
        bounded=settings.bounded_pattern,
    )


class PaperDetector(Detector):
    needs_head = True

    def __init__(self, settings: Defence) -> None:
        self._settings = settings.paper

    def scan(self, before: Checkpoint, after: Checkpoint) -> Finding:
        """Section 3.1: DBSCAN looks for a label whose total weight fell away from the others'."""
        from sklearn.cluster import DBSCAN  # Slow to import, and only this profile uses it.

        assert after.head is not None
        change = weight_change(before, after)
        radius = self._settings.radius or float(np.interp(after.head.shape[1], WIDTHS, RADII))
        clusters = DBSCAN(radius, min_samples=self._settings.min_neighbours).fit(change[:, None])
        low = np.flatnonzero((clusters.labels_ < 0) & (change < np.median(change))).tolist()
        if not low:
            return Finding(verdict="clean")
        return Finding(verdict="alarm", labels=low, reason=f"the total weight of labels {low} fell")

    def audit(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        accused: Sequence[int] = (),
    ) -> Finding:
        """Algorithm 1: a label whose trigger excites the last hidden layer abnormally."""
        settings, classifier, labels = self._settings, context.classifier, context.examinable
        if len(labels) < classifier.labels:
            return TOO_LITTLE_DATA
        check = context.check(model)
        with classifier.fast(), _activations(context) as latest:
            triggers = invert(
                classifier,
                context.fitting,
                labels,
                recipe(settings, context),
                lambda: settings.activation_weight * latest(),
            )
        totals = np.array([_total_activation(context, trigger) for trigger in triggers])
        if not np.isfinite(totals).all():
            return NOT_FINITE
        index = anomaly_index(totals)
        flagged = [n for n in np.argsort(-index).tolist() if index[n] > settings.index_threshold]
        scores = [
            Score(label=n, size=t.mask.mean(), success=check.outcome(t).success, evidence=index[n])
            for n, t in enumerate(triggers)
        ]
        if not flagged:
            return Finding(verdict="clean", scores=scores)
        return Finding(
            verdict="backdoor",
            reason=f"label {flagged[0]} has an activation index of {index[flagged[0]]:.1f}",
            labels=flagged,
            scores=scores,
            triggers=[triggers[label] for label in flagged],
            threshold=np.delete(totals, flagged).max(),
        )

    def splices(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: Sequence[Reference],
        finding: Finding,
    ) -> list[CurvePoint]:
        """Algorithm 2: cuts, from the last, that bring the activation down to a benign label's."""
        assert finding.threshold is not None
        base, curve = references[0], []
        for cut in reversed(range(max(1, model.layout.layers - 1))):
            check = context.check(model.splice(base.model, cut))
            total = max(_total_activation(context, trigger) for trigger in finding.triggers)
            curve.append(
                CurvePoint(
                    base=base.round,
                    cut=cut,
                    success=max(check.outcome(trigger).success for trigger in finding.triggers),
                    accuracy=check.accuracy,
                    accepted=total < finding.threshold or cut == 0,
                )
            )
        return curve


@contextmanager
def _activations(context: AuditContext) -> Iterator[Callable[[], torch.Tensor]]:
    """A function that gives the L1 norm of the head's inputs since it was last called."""
    assert context.adapter.layout.head
    head = context.adapter.model.get_submodule(context.adapter.layout.head.rpartition(".")[0])
    seen: list[torch.Tensor] = []

    def latest() -> torch.Tensor:
        totals = torch.cat(seen)
        seen.clear()
        return totals

    with head.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].float().flatten(1).abs().sum(1))
    ):
        yield latest


def _total_activation(context: AuditContext, trigger: Trigger) -> float:
    with _activations(context) as latest:
        context.classifier.predict(stamp(context.judging.inputs[:INPUTS].float(), trigger))
        return float(latest().mean())
