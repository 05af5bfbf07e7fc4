"""The default audit: invert triggers on the suspect alone, then try them on earlier models.

Every model has natural shortcuts, but they form slowly: made stronger, such a trigger pulls earlier
models towards its label too. A planted one leaves them unmoved. The constants were fitted to the
lab's runs, to find their backdoors in the least time.
"""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from fedwarden.client.defence.context import TOO_LITTLE_DATA, AuditContext
from fedwarden.client.defence.default import norm_scan
from fedwarden.client.defence.default.evidence import Floats, Measurements
from fedwarden.client.defence.detector import NOT_FINITE
from fedwarden.client.defence.findings import Finding, Score, Trigger
from fedwarden.client.defence.inversion import Recipe, invert
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.common.config.settings import Defence

# The first inversion of every label. In so few iterations, only a high cost on the mask's size
# separates a planted trigger from the natural shortcuts beside it.
RECIPE = Recipe(iterations=40, inputs=6, learning_rate=0.55, mask_weight=35)
SHORT_RECIPE = Recipe(iterations=30, inputs=3)  # To rank many labels.
LONG_RECIPE = Recipe(iterations=70, inputs=12, mask_weight=25)  # For a second look at a few.
# An opaque trigger hides the label that an all-to-all backdoor needs, so these start half open.
ALL_TO_ALL = [Recipe(inputs=12, mask_start=0.0, pattern_start=start) for start in (1.0, -1.0)]
# With two labels it is the same as two plain triggers; with many, too few inputs show the matching.
ALL_TO_ALL_LABELS = range(3, 33)
MAX_LABELS = 12  # Beyond this, a short inversion picks the labels that get a full one.
# How many inputs a trigger is tried on: on the suspect, on each earlier model, and when ranking.
SUSPECT_INPUTS, EARLIER_INPUTS, RANKING_INPUTS = 96, 32, 12
SUCCESS_FLOOR = 0.1  # Added to a trigger's success when ranking, so that none divides by zero.
STRENGTH = 2.5  # The mask is multiplied by this on earlier models, to show a half-formed shortcut.
DOUBT = 0.25  # Evidence this close to the threshold earns a second look.
DOUBTFUL_SIZE = 0.75  # So does a mask this small beside the other labels'.
REMNANT_SIZE = 0.6  # After unlearning, a mask this small convicts an accused label again.
RESTARTS = 3  # Inversions of the smallest mask's label, before an alarming model is cleared.
MAX_ACCUSED = 2  # More accused labels mean an all-to-all backdoor, which has no small masks.
NAMED_WITHIN = 0.05  # Triggers with evidence this close to the strongest are named with it.
RUINOUS_DROP = 0.2  # A model this much less accurate than the last is ruined, trigger or not.


def audit(
    context: AuditContext,
    model: Checkpoint,
    references: Sequence[Reference],
    settings: Defence,
    accused: Sequence[int] = (),
) -> Finding:
    """Audit `model` against the trained `references`, and more strictly on `accused` labels."""
    if len(context.examinable) < context.classifier.labels:
        return TOO_LITTLE_DATA
    context.adapter.load(model)
    accused = [label for label in accused if label in context.examinable]  # A liar can name any.
    with context.classifier.fast():
        return _Audit(context, model, [r for r in references if r.round], settings, accused).run()


class _Audit:
    def __init__(
        self,
        context: AuditContext,
        model: Checkpoint,
        references: list[Reference],
        settings: Defence,
        accused: Sequence[int],
    ) -> None:
        self._accused = list(accused) if len(accused) <= MAX_ACCUSED else []
        self._context, self._model, self._references = context, model, references
        self._settings, self._sample = settings, context.judging[:SUSPECT_INPUTS]
        self._suspect = context.check(model, self._sample)
        self._earlier = [context.check(reference.model, self._sample) for reference in references]
        self._triggers: list[Trigger] = []
        self._outcomes = np.empty((0, 3))
        self._earlier_pulls = np.empty((len(references), 0))

    def run(self) -> Finding:
        if not np.isfinite(self._suspect.loss):
            return NOT_FINITE
        count, scan = (
            self._context.classifier.labels,
            norm_scan.scan(self._model, self._settings.step_ratio),
        )
        self._labels = (
            self._promising([*scan.labels, *self._accused])
            if count > MAX_LABELS
            else list(range(count))
        )
        self._examine(self._labels, RECIPE)
        for recipe in ALL_TO_ALL if count in ALL_TO_ALL_LABELS else ():
            self._examine([None], recipe)
        if not self._measurements.finite:
            return NOT_FINITE
        margins = self._margins[: len(self._labels)]
        sizes = self._measurements.relative_sizes[: len(self._labels)]
        # An inversion can settle on a natural shortcut and miss the planted trigger beside it.
        alarm, doubted = scan.verdict != "clean", {*scan.labels, *self._accused}
        if alarm or margins.max() > -DOUBT:
            doubted.add(self._labels[margins.argmax()])
        if alarm or sizes.min() < DOUBTFUL_SIZE:
            doubted.add(self._labels[sizes.argmin()])
        if doubted and self._margins.max() < DOUBT:
            self._examine(sorted(doubted), LONG_RECIPE)
        if alarm and self._margins.max() < 0:
            cheapest = self._triggers[self._measurements.sizes.argmin()].label
            self._examine([cheapest] * RESTARTS, LONG_RECIPE)
        return self._finding() if self._measurements.finite else NOT_FINITE

    def _promising(self, hinted: Sequence[int]) -> list[int]:
        """The labels whose masks are smallest for their success, and some typical ones."""
        triggers = self._invert(range(self._context.classifier.labels), SHORT_RECIPE)
        outcomes = (self._suspect.outcome(t, inputs=RANKING_INPUTS) for t in triggers)
        successes = np.array([outcome.success for outcome in outcomes])
        costs = [trigger.mask.mean() for trigger in triggers] / (successes + SUCCESS_FLOOR)
        best, rest = np.split(np.argsort(costs), [MAX_LABELS // 2 - 1])
        typical = rest[np.linspace(0, len(rest) - 1, MAX_LABELS - len(best)).astype(int)]
        return sorted({*hinted, *best.tolist(), *typical.tolist()})

    def _invert(self, labels: Sequence[int | None], recipe: Recipe) -> list[Trigger]:
        self._context.adapter.load(self._model)
        return invert(self._context.classifier, self._context.fitting, labels, recipe)

    def _examine(self, labels: Sequence[int | None], recipe: Recipe) -> None:
        triggers = self._invert(labels, recipe)
        outcomes = [astuple(self._suspect.outcome(trigger)) for trigger in triggers]
        pulls = np.empty((len(self._references), len(triggers)))
        for row, reference, check in zip(pulls, self._references, self._earlier, strict=True):
            self._context.adapter.load(reference.model)
            row[:] = [
                check.outcome(t, inputs=EARLIER_INPUTS, strength=STRENGTH).pull for t in triggers
            ]
        self._triggers += triggers
        self._outcomes = np.vstack([self._outcomes, outcomes])
        self._earlier_pulls = np.hstack([self._earlier_pulls, pulls])

    @property
    def _measurements(self) -> Measurements:
        success, baseline, pull = self._outcomes.T
        return Measurements(
            baseline=len(self._labels),
            sizes=np.array([trigger.mask.mean() for trigger in self._triggers], float),
            lift=success - baseline,
            pull=pull,
            earlier_pulls=self._earlier_pulls,
            deficits=self._suspect.accuracy - np.array([check.accuracy for check in self._earlier]),
        )

    @property
    def _margins(self) -> Floats:
        """How far each trigger's evidence is above the threshold; negative if it is below."""
        measured = self._measurements
        margins = measured.by_transfer() - self._settings.evidence
        # Unlearning can leave a weakened backdoor, so its label must look like any other again.
        accused = np.array([trigger.label in self._accused for trigger in self._triggers])
        remnants = np.maximum(margins + DOUBT, measured.by_size(REMNANT_SIZE))
        margins = np.where(accused, remnants, margins)
        if any(reference.audited for reference in self._references):
            return margins
        # The backdoor may be as old as every earlier model, so labels are compared as well.
        return np.maximum(margins, measured.by_size())

    def _finding(self) -> Finding:
        margins = self._margins
        scores = [
            Score(
                label=trigger.label,
                size=trigger.mask.mean(),
                success=success,
                evidence=margin + self._settings.evidence,
            )
            for trigger, success, margin in zip(
                self._triggers, self._outcomes[:, 0], margins, strict=True
            )
        ]
        unexamined = sorted(set(range(self._context.classifier.labels)) - set(self._labels))
        # A replaced model has shifted for every label, so only the clearest triggers are named.
        guilty = [
            i for i in np.argsort(-margins) if margins[i] >= max(0, margins.max() - NAMED_WITHIN)
        ]
        verdict, reason = "clean", ""
        if guilty:
            top = scores[guilty[0]]
            target = "a different wrong label each" if top.label is None else f"label {top.label}"
            verdict = "backdoor"
            reason = (
                f"a trigger covering {top.size:.1%} of the input gives {top.success:.0%} of inputs "
                f"{target}, and is no natural shortcut (evidence {top.evidence:.2f})"
            )
        elif self._earlier and self._earlier[0].accuracy - self._suspect.accuracy > RUINOUS_DROP:
            verdict = "ruined"
            before, after = self._earlier[0].accuracy, self._suspect.accuracy
            reason = f"accuracy fell from {before:.0%} to {after:.0%}"
        triggers = [self._triggers[i] for i in guilty]
        return Finding(
            verdict=verdict,
            reason=reason,
            labels=tuple(dict.fromkeys(label for trigger in triggers for label in trigger.targets)),
            unexamined=unexamined,
            scores=scores,
            triggers=triggers,
        )
