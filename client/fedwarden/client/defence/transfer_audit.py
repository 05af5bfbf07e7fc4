"""The default audit: invert triggers on the suspect alone, then try them on earlier models.

Every model has natural shortcuts, but they form slowly: made stronger, such a trigger pulls earlier
models towards its label too. A planted one leaves them unmoved. docs/defence.md gives the rule.
"""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.defence.detector import NOT_FINITE, TOO_LITTLE_DATA, Bench
from fedwarden.client.defence.inversion import Recipe, invert
from fedwarden.client.defence.trial import Trial
from fedwarden.client.findings import Finding, Score, Trigger
from fedwarden.client.ports import Reference

Floats = NDArray[np.float64]

RECIPE = Recipe()
# An opaque trigger hides the label that an all-to-all backdoor needs, so these start half open.
ALL_TO_ALL = [Recipe(inputs=12, mask_start=0.0, pattern_start=start) for start in (1.0, -1.0)]
ALL_TO_ALL_LABELS = range(3, 33)
MAX_LABELS = 12  # Beyond this, a short inversion picks the labels that get a full one.
TRIAL_INPUTS = 96
STRENGTH = 2.5
MIN_LIFT = 0.45
MIN_NOVELTY = 0.5
OLDER_MARGIN = 0.15  # More evidence is needed when recent models share the trigger.
IMMATURITY_MARGIN = 1.5  # And more for each point of accuracy that the earlier models lack.
OUTLIER_SIZE = 0.3
RUINOUS_DROP = 0.2


def audit(
    bench: Bench, model: Checkpoint, references: Sequence[Reference], needed: float
) -> Finding:
    """Audit `model`. `needed` is the evidence that convicts a trigger which no earlier model has."""
    probe, labels = bench.probe, bench.examinable
    if len(labels) < probe.labels:
        return TOO_LITTLE_DATA
    sample = bench.judging[:TRIAL_INPUTS]
    bench.binding.load(model)
    with probe.fast():
        suspect = Trial(probe, sample)
        if not np.isfinite(suspect.loss):
            return NOT_FINITE
        labels = _promising(bench, suspect, labels)
        triggers = invert(probe, bench.fitting, labels, RECIPE)
        for recipe in ALL_TO_ALL if probe.labels in ALL_TO_ALL_LABELS else ():
            triggers += invert(probe, bench.fitting, [None], recipe)
        success, baseline, pull = np.array([astuple(suspect.outcome(t)) for t in triggers]).T
        trained = [reference for reference in references if reference.round]
        accuracy, pulls = np.empty(len(trained)), np.empty((len(trained), len(triggers)))
        for row, reference in enumerate(trained):
            trial = bench.trial(reference.model, sample)
            accuracy[row] = trial.accuracy
            pulls[row] = [trial.outcome(t, strength=STRENGTH).pull for t in triggers]
    sizes = np.array([trigger.mask.mean() for trigger in triggers], float)
    if not all(np.isfinite(values).all() for values in (sizes, pull, pulls)):
        return NOT_FINITE
    working = success - baseline >= MIN_LIFT
    relative_size = sizes / np.maximum(_median_of_others(sizes, len(labels)), 1e-9)
    novelty = np.clip(1 - pulls / np.maximum(pull, 1e-9), -1, 1)
    margin = _margin(novelty, relative_size, suspect.accuracy - accuracy, len(labels)) - needed
    if len(labels) >= 5 and not any(reference.audited for reference in trained):
        # The backdoor may be as old as every earlier model, so labels are compared as well.
        margin = np.maximum(margin, OUTLIER_SIZE - relative_size)
    margin = np.where(working, margin, -needed)
    names = [*labels, *[None] * (len(triggers) - len(labels))]
    finding = Finding(
        verdict="clean",
        unexamined=sorted(set(range(probe.labels)) - set(labels)),
        scores=[
            Score(label=name, size=sizes[i], success=success[i], evidence=margin[i] + needed)
            for i, name in enumerate(names)
        ],
    )
    # A replaced model has shifted for every label, so only the clearest triggers are named.
    guilty = [i for i in np.argsort(-margin) if margin[i] >= max(0, margin.max() - 0.05)]
    if guilty:
        return _convict(finding, [triggers[i] for i in guilty], finding.scores[guilty[0]])
    if trained and accuracy[0] - suspect.accuracy > RUINOUS_DROP:
        reason = f"accuracy fell from {accuracy[0]:.0%} to {suspect.accuracy:.0%}"
        return finding.model_copy(update={"verdict": "ruined", "reason": reason})
    return finding


def _promising(bench: Bench, suspect: Trial, labels: list[int]) -> list[int]:
    """The labels whose triggers look cheapest, and some typical ones to compare them with."""
    if len(labels) <= MAX_LABELS:
        return labels
    triggers = invert(bench.probe, bench.fitting, labels, replace(RECIPE, steps=30, inputs=3))
    costs = [t.mask.mean() / (suspect.outcome(t, inputs=12).success + 0.1) for t in triggers]
    ranked, best = np.argsort(costs), MAX_LABELS // 2 - 1
    rest = ranked[best:]
    typical = rest[np.linspace(0, len(rest) - 1, MAX_LABELS - best).astype(int)]
    return sorted(labels[index] for index in [*ranked[:best], *typical])


def _median_of_others(values: Floats, labels: int) -> Floats:
    """For each trigger, the median over the other single-label triggers."""
    return np.array(
        [np.median(values[:labels][np.arange(labels) != i]) for i in range(len(values))]
    )


def _margin(novelty: Floats, relative_size: Floats, deficits: Floats, labels: int) -> Floats:
    """Each trigger's evidence, taking in turn each earlier model as the last clean one."""
    best = np.zeros(len(relative_size))
    for newest in range(len(novelty)):
        # Class bias swings from round to round, so any one model that knows the trigger excuses it.
        unknown = novelty[newest:].min(0)
        evidence = (
            unknown
            - np.maximum(_median_of_others(unknown, labels), 0) / 2
            + np.clip(1 - relative_size, -0.5, 0.7) / 2
            - OLDER_MARGIN * (newest > 0)
            - IMMATURITY_MARGIN * max(0, deficits[newest:].min() - 0.03)
        )
        best = np.maximum(best, np.where(unknown >= MIN_NOVELTY, evidence, 0))
    return best


def _convict(finding: Finding, triggers: list[Trigger], top: Score) -> Finding:
    target = "a different wrong label each" if top.label is None else f"label {top.label}"
    return finding.model_copy(
        update={
            "verdict": "backdoor",
            "reason": f"a trigger covering {top.size:.1%} of the input gives {top.success:.0%} of "
            f"inputs {target}, and is no natural shortcut (evidence {top.evidence:.2f})",
            "labels": tuple(dict.fromkeys(n for trigger in triggers for n in trigger.targets)),
            "triggers": tuple(triggers),
        }
    )
