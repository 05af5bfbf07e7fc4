"""An experiment's results as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import mean

from scipy.stats import binomtest

from fedwarden.lab.experiments.config import Experiment
from fedwarden.lab.experiments.records import Result, Verdict
from fedwarden.lab.experiments.screening_trial import ArmResult

WORKING = 0.4  # An attack counts if, undefended, it lifts the trigger's success by this much.
HARMFUL, SUCCESS_MARGIN = 0.01, 0.02  # From the clean model's accuracy, and its success.


def rate(outcomes: Iterable[bool]) -> str:
    """A count with its 95% Wilson interval."""
    hits = list(outcomes)
    if not hits:
        return "-"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)}/{len(hits)} ({100 * low:.1f}-{100 * high:.1f}%)"


def line(result: Result) -> str:
    """One trial, for the progress display."""
    found = [
        f"{a.verdict} {a.labels or ''} in round {a.round}"
        for a in result.audits
        if a.verdict != "clean"
    ]
    success = f", attack success {result.success:.1%}" if result.success is not None else ""
    events = "".join(f"; {event}" for event in [*found, *result.outcomes])
    return (
        f"{result.spec}: accuracy {result.accuracy:.1%}{success}{events} ({result.seconds:.0f} s)"
    )


def arm_line(result: ArmResult) -> str:
    figures = f"accuracy {result.accuracy:.1%}, attack success {result.success:.1%}"
    return f"{result.spec}: {figures} ({result.seconds:.0f} s)"


def arms(results: Sequence[ArmResult]) -> str:
    """One row for each attack and arm, averaged over the seeds."""
    groups: dict[tuple[str, str], list[ArmResult]] = {}
    for result in results:
        groups.setdefault((result.spec.attack, result.spec.arm), []).append(result)
    rows = [
        {
            "Attack": attack,
            "Arm": arm,
            "Accuracy": _percent(r.accuracy for r in runs),
            "Attack success": _percent((r.success for r in runs), worst=True),
            "Accuracy when triggered": _percent(r.robust_accuracy for r in runs),
            "Attackers' updates kept": _percent(r.attackers_kept for r in runs),
            "Honest updates kept": _percent(r.honest_kept for r in runs),
            "The least kept honest site's": _percent(r.least_kept for r in runs),
            "Rounds rolled back": str(sum(r.rolled_back for r in runs)),
            "Halted": f"{sum(r.halted for r in runs)}/{len(runs)}",
        }
        for (attack, arm), runs in groups.items()
    ]
    return _table(rows)


def markdown(experiment: Experiment, results: Sequence[Result]) -> str:
    defended = [result for result in results if result.spec.profile != "off"]
    sections = {
        "Attacks": _attacks(experiment, results),
        "Other detectors on the same attacked models": _baseline_attacks(experiment, results),
        "Clean runs": _clean(experiment, [result for result in defended if not result.spec.attack]),
    }
    return "\n".join(f"## {title}\n\n{_table(rows)}" for title, rows in sections.items() if rows)


def _table(rows: list[dict[str, str]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _percent(values: Iterable[float | None], *, worst: bool = False) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    return f"{mean(known):.1%}" + (f" (max {max(known):.1%})" if worst and len(known) > 1 else "")


def _counted(
    results: Sequence[Result], attack: str, profile: str
) -> list[tuple[Result, Result | None]]:
    """The trials of an attack that works without the defence, each with that undefended run."""
    by_spec = {result.spec: result for result in results}
    pairs = [
        (result, by_spec.get(result.spec.model_copy(update={"profile": "off"})))
        for result in results
        if (result.spec.attack, result.spec.profile) == (attack, profile)
    ]
    return [(r, off) for r, off in pairs if not off or _works(off)]


def _works(undefended: Result) -> bool:
    if undefended.success is None:  # An attack with no trigger.
        return (undefended.clean_accuracy or 0) - undefended.accuracy >= HARMFUL
    return undefended.success - (undefended.clean_success or 0) >= WORKING


def _undone(result: Result) -> bool:
    rise = (result.success or 0) - (result.clean_success or 0)
    return rise <= SUCCESS_MARGIN and (result.clean_accuracy or 0) - result.accuracy <= HARMFUL


def _convictions(audits: Sequence[Verdict]) -> list[Verdict]:
    return [audit for audit in audits if audit.verdict == "backdoor"]


def _right_label(experiment: Experiment, result: Result, audits: Sequence[Verdict]) -> bool:
    labels = next((audit.labels for audit in _convictions(audits)), [])
    if experiment.attacks[result.spec.attack or ""].all_to_all:
        return len(labels) > 2
    return labels[:1] == [result.spec.target]


def _attacks(experiment: Experiment, results: Sequence[Result]) -> list[dict[str, str]]:
    rows = []
    for attack in experiment.attacks:
        for profile in (profile for profile in experiment.profiles if profile != "off"):
            pairs = _counted(results, attack, profile)
            trials = [result for result, _ in pairs]
            tried = sum((r.spec.attack, r.spec.profile) == (attack, profile) for r in results)
            rows.append(
                {
                    "Attack": attack,
                    "Profile": profile,
                    "Works undefended": f"{len(pairs)}/{tried}"
                    if "off" in experiment.profiles
                    else "not run",
                    "Scan fired": rate(any(s.verdict != "clean" for s in r.scans) for r in trials),
                    "Detected": rate(bool(_convictions(r.audits)) for r in trials),
                    "Right label": rate(_right_label(experiment, r, r.audits) for r in trials),
                    "Undone": rate(map(_undone, trials)),
                    "Accuracy, undefended": _percent(off.accuracy for _, off in pairs if off),
                    "Success, undefended": _percent(off.success for _, off in pairs if off),
                    "Success, released": _percent((r.success for r in trials), worst=True),
                    "Success, clean model": _percent((r.clean_success for r in trials), worst=True),
                    "Accuracy, before": _percent(r.accuracy_before for r in trials),
                    "Accuracy, released": _percent(r.accuracy for r in trials),
                    "Accuracy, clean model": _percent(r.clean_accuracy for r in trials),
                    "Attacker tops suspects": rate(
                        bool(set(r.suspects[:1]) & set(r.attackers)) for r in trials
                    ),
                    "Finished": f"{sum(r.state == 'finished' for r in trials)}/{len(trials)}",
                }
            )
    return rows


def _baseline_attacks(experiment: Experiment, results: Sequence[Result]) -> list[dict[str, str]]:
    rows = []
    for attack in experiment.attacks:
        for name, settings in experiment.shadows.items():
            counted = _counted(results, attack, "default")
            pairs = [(r, r.shadows[name]) for r, _ in counted if name in r.shadows]
            scans = settings.detector == "paper"
            rows.append(
                {
                    "Attack": attack,
                    "Detector": name,
                    "Scan fired": rate(bool(s.alarms) for _, s in pairs if scans),
                    "Detected": rate(bool(_convictions(s.audits)) for _, s in pairs),
                    "Right label": rate(_right_label(experiment, r, s.audits) for r, s in pairs),
                    "Success after its splice": _percent(
                        (s.repaired_success for _, s in pairs), worst=True
                    ),
                }
            )
    return rows


def _clean(experiment: Experiment, results: Sequence[Result]) -> list[dict[str, str]]:
    def row(
        name: str, runs: Sequence[Result], alarms: Iterable[bool], audits: list[Verdict]
    ) -> dict[str, str]:
        return {
            "Detector": name,
            "Runs": str(len(runs)),
            "Accuracy": _percent(result.accuracy for result in runs),
            "Scan false alarms": rate(alarms),
            "Audit false verdicts": rate(
                a.verdict in ("backdoor", "ruined", "disputed") for a in audits
            ),
            "Audits with no majority": str(sum(a.verdict == "inconclusive" for a in audits)),
            "Rollbacks": str(sum(r.outcomes.count("rolled_back") for r in runs)),
            "Finished": f"{sum(r.state == 'finished' for r in runs)}/{len(runs)}",
        }

    rows = []
    for profile in dict.fromkeys(result.spec.profile for result in results):
        runs = [result for result in results if result.spec.profile == profile]
        alarms = [scan.verdict != "clean" for result in runs for scan in result.scans]
        rows.append(row(profile, runs, alarms, [audit for r in runs for audit in r.audits]))
    for name, settings in experiment.shadows.items():
        runs = [result for result in results if name in result.shadows]
        alarms = [scan.round in r.shadows[name].alarms for r in runs for scan in r.scans]
        audits = [audit for result in runs for audit in result.shadows[name].audits]
        rows.append(row(name, runs, alarms if settings.detector == "paper" else [], audits))
    return rows
