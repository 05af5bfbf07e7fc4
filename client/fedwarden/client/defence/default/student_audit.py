"""The default audit: invert triggers on the suspect, then try them on its student.

Every model has natural shortcuts, and a student picks those up from ordinary inputs. A trigger's
evidence is the pull that it has on the suspect alone, times the share of its effect that the
student lacks. See docs/defence.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from fedwarden.client.defence import rebuilding
from fedwarden.client.defence.context import TOO_LITTLE_DATA, AuditContext
from fedwarden.client.defence.default import columns, norm_scan
from fedwarden.client.defence.detector import NOT_FINITE
from fedwarden.client.defence.findings import Finding, Score, Trigger
from fedwarden.client.defence.inversion import Recipe, invert
from fedwarden.client.defence.sample import SAMPLE_SIZE
from fedwarden.client.defence.student import remembered
from fedwarden.client.defence.trigger_check import Outcome
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.common.config.settings import Defence

# The first inversion of every label. In so few iterations, only a high cost on the mask's size
# separates a planted trigger from the natural shortcuts beside it.
RECIPE = Recipe(iterations=40, inputs=6, learning_rate=0.55, mask_weight=35)
SHORT_RECIPE = Recipe(iterations=30, inputs=3)  # To rank many labels.
LONG_RECIPE = Recipe(iterations=60, inputs=8, mask_weight=25)  # For a second look at a few.
FAINT_RECIPE = Recipe(iterations=30, inputs=4, faint=True)
DOUBTED = 3
MAX_LABELS = 12  # Beyond this, a short inversion picks the labels that get a full one.
# How many inputs a trigger is judged on, how many rank it, and how many one source label needs.
JUDGING_INPUTS, RANKING_INPUTS, SOURCE_INPUTS = 128, 16, 8
# A student knows less of a label that its site hardly has, so evidence on one counts for this much.
UNFAMILIAR = 0.6
ACCUSED = 2.5  # And so much on one that has had a backdoor, which may be half gone or half back.


@dataclass(frozen=True)
class _Trial:
    trigger: Trigger
    suspect: Outcome
    student: Outcome

    @property
    def excess(self) -> float:
        return self.suspect.pull - self.student.pull


def audit(
    context: AuditContext,
    model: Checkpoint,
    start: Checkpoint,
    settings: Defence,
    accused: Sequence[int] = (),
    previous: Checkpoint | None = None,
) -> Finding:
    """Audit `model`, which was trained from `start`, and more strictly on `accused` labels.

    Args:
        previous: The trained model before it or, for a splice, its base. The accused labels are
            compared with that too, since a student can learn what is left of a backdoor.
    """
    if not context.can_judge:
        return TOO_LITTLE_DATA
    context.adapter.load(model)
    hinted = {*accused[:MAX_LABELS], *norm_scan.scan(model, settings.step_ratio).labels}
    with context.classifier.fast():
        if not context.check(model).plain.isfinite().all():
            return NOT_FINITE
        search = _Search(context, model, rebuilding.student(context, model, start))
        examined = search.run(sorted(hinted))
        if previous and (again := [label for label in accused if label in examined]):
            search.compare_with(previous, again)
    return search.finding(examined, settings.evidence, accused) if examined else TOO_LITTLE_DATA


def _likeliest(labels: Sequence[int], trials: Sequence[_Trial], count: int) -> list[int]:
    order = sorted(range(len(labels)), key=lambda index: -trials[index].excess)
    return [labels[index] for index in order[:count]]


class _Search:
    def __init__(self, context: AuditContext, model: Checkpoint, student: Checkpoint) -> None:
        self._context, self._classifier = context, context.classifier
        self._familiar = context.familiar(model)
        self._model, self._suspect = model, context.check(model, context.judging[:JUDGING_INPUTS])
        self._trials: list[_Trial] = []
        self._refer_to(student)

    def run(self, hinted: Sequence[int]) -> list[int]:
        """Try triggers, and return the labels that they were for."""
        labels = list(range(self._classifier.labels))
        if not (kind := self._context.classification).exclusive:
            # A student knows nothing of an output that is always the same at its site.
            labels = [n for n in self._familiar if kind.opposite(n) in self._familiar]
        hinted = [label for label in hinted if label in labels]  # A liar can name any.
        if self._classifier.tabular:
            self._trials = self._tried(self._in_columns(labels))
            return labels
        if len(labels) > MAX_LABELS:
            ranked = self._tried(self._inverted(labels, SHORT_RECIPE), RANKING_INPUTS)
            labels = sorted({*hinted, *_likeliest(labels, ranked, MAX_LABELS)})
        self._trials = first = self._tried(self._inverted(labels, RECIPE))
        # An inversion can settle on a natural shortcut, or find only part of a planted trigger.
        doubted = sorted({*hinted, *_likeliest(labels, first, DOUBTED)})
        triggers = self._inverted(doubted, LONG_RECIPE, steered=True)
        if pair := self._likeliest_source(labels, first):
            triggers += self._inverted([pair[1]], LONG_RECIPE, pair[0])
        triggers += self._inverted(labels, FAINT_RECIPE, steered=True)
        self._trials = first + self._tried(triggers)
        return labels

    def compare_with(self, earlier: Checkpoint, labels: Sequence[int]) -> None:
        """Try more triggers, with an earlier model in the student's place."""
        self._refer_to(earlier)
        if self._classifier.tabular:
            self._trials += self._tried(self._in_columns(labels))
        else:
            self._trials += self._tried(self._inverted(labels, LONG_RECIPE, steered=True))

    def finding(self, examined: Sequence[int], threshold: float, accused: Sequence[int]) -> Finding:
        if not np.isfinite([trial.excess for trial in self._trials]).all():
            return NOT_FINITE
        scores = [
            Score(
                label=trial.trigger.label,
                size=trial.trigger.mask.mean(),
                success=trial.suspect.success,
                evidence=self._evidence(trial, accused),
            )
            for trial in self._trials
        ]
        order = np.argsort([-score.evidence for score in scores])
        guilty = [index for index in order if scores[index].evidence >= threshold][:MAX_LABELS]
        reason = ""
        if guilty:
            top, student = scores[guilty[0]], self._trials[guilty[0]].student
            target = self._context.classification.describe(top.label or 0)
            reason = (
                f"a trigger covering {top.size:.1%} of the input gives {top.success:.0%} of inputs "
                f"{target}, and {student.success:.0%} on the model that it is compared with "
                f"(evidence {top.evidence:.2f})"
            )
        return Finding(
            verdict="backdoor" if guilty else "clean",
            reason=reason,
            labels=tuple(dict.fromkeys(scores[index].label or 0 for index in guilty)),
            unexamined=sorted(set(range(self._classifier.labels)) - set(examined)),
            scores=scores,
            triggers=[self._trials[index].trigger for index in guilty],
        )

    def _refer_to(self, student: Checkpoint) -> None:
        self._models = self._model, student
        self._student = self._context.check(student, self._suspect.sample, like=self._suspect)
        self._as_student = remembered(self._context.adapter.model)

    def _evidence(self, trial: _Trial, accused: Sequence[int]) -> float:
        suspect, student, excess = trial.suspect, trial.student, max(0.0, trial.excess)
        if self._classifier.tabular:
            # Each column that is set takes a row further from all others, and a student of few
            # rows is more easily wrong out there.
            rows = min(1, len(self._classifier.sample) / SAMPLE_SIZE)
            share = max(0, suspect.success - student.success)
            share *= math.sqrt(rows / max(2, float(trial.trigger.mask.sum())))
        else:
            share = suspect.success * (excess / suspect.pull if suspect.pull > excess else 1)
            share *= ACCUSED if trial.trigger.label in accused else 1
        return excess * share * (1 if trial.trigger.label in self._familiar else UNFAMILIAR)

    def _inverted(
        self,
        labels: Sequence[int],
        recipe: Recipe,
        source: int | None = None,
        *,
        steered: bool = False,
    ) -> list[Trigger]:
        self._context.adapter.load(self._models[0])

        def student(inputs: torch.Tensor) -> Any:
            return self._as_student(partial(self._classifier.margins, inputs))

        fitting, unmoved = self._context.fitting, student if steered else None
        return invert(self._classifier, fitting, labels, recipe, source=source, unmoved=unmoved)

    def _tried(self, triggers: Sequence[Trigger], inputs: int = JUDGING_INPUTS) -> list[_Trial]:
        self._context.adapter.load(self._models[0])
        outcomes = [self._suspect.outcome(trigger, inputs=inputs) for trigger in triggers]
        self._context.adapter.load(self._models[1])
        return [
            _Trial(trigger, seen, self._student.outcome(trigger, inputs=inputs, pixels=seen.pixels))
            for trigger, seen in zip(triggers, outcomes, strict=True)
        ]

    def _likeliest_source(
        self, labels: Sequence[int], trials: Sequence[_Trial]
    ) -> tuple[int, int] | None:
        """The label on whose inputs alone a trigger looks most planted, and that trigger's."""
        excesses = {
            (source, label): float((trial.suspect.pulls - trial.student.pulls)[own].mean())
            for label, trial in zip(labels, trials, strict=True)
            for source in trial.suspect.labels.unique().tolist()
            if SOURCE_INPUTS <= (own := trial.suspect.labels == source).sum() < len(own)
        }
        return max(excesses, key=excesses.__getitem__, default=None)

    def _in_columns(self, labels: Sequence[int]) -> list[Trigger]:
        """For each label, the few columns that tell the suspect from its student best."""
        classifier, rows = self._classifier, self._context.fitting.inputs[:JUDGING_INPUTS]

        def excess(masks: torch.Tensor, patterns: torch.Tensor) -> torch.Tensor:
            rises = []
            for model in self._models:
                self._context.adapter.load(model)
                rises.append(columns.margins(classifier, rows, masks, patterns))
            return rises[0] - rises[1]

        alone, triggers = excess(*columns.single(classifier)), []
        for label in sorted(labels, key=lambda label: -alone[:, label].max())[:MAX_LABELS]:
            masks, patterns = columns.combined(classifier, alone[:, label])
            scores, sizes = excess(masks, patterns)[:, label], masks.flatten(1).sum(1)
            for size in sizes.unique():
                best = scores.where(sizes == size, -torch.inf).argmax()
                triggers.append(
                    columns.trigger(masks[best], patterns[best], label, classifier.labels)
                )
        return triggers
