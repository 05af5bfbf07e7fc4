"""An experiment's plots: an overview, and for each attack the MPS paper's figures 4 to 8."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwarden.client.defence.findings import Score
from fedwarden.client.tools.report.figures import BLUE, GREY, RED
from fedwarden.lab.experiments.records import Result
from fedwarden.lab.experiments.screening_trial import ArmResult


def write(results: Sequence[Result], out: Path) -> None:
    _overview(results).savefig(out / "overview.png", dpi=110)
    detailed = {result.spec.attack: result for result in reversed(results) if result.curve}
    for attack, result in detailed.items():
        spec = result.spec.model_copy(update={"attack": None, "target": 0})
        clean = next(other for other in results if other.spec == spec)
        _incident(result, clean).savefig(out / f"attack-{attack}.png", dpi=110)


def write_arms(results: Sequence[ArmResult], out: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for attack in dict.fromkeys(result.spec.attack for result in results):
        runs = [result for result in results if result.spec.attack == attack]
        names = [run.spec.arm for run in runs]
        left.scatter([run.accuracy for run in runs], names, alpha=0.7)
        right.scatter([run.success for run in runs], names, alpha=0.7, label=attack)
    left.set(xlabel="Accuracy")
    right.set(xlabel="Attack success", xlim=(-0.03, 1.03))
    right.legend(title="Attack")
    figure.savefig(out / "overview.png", dpi=110)


def _overview(results: Sequence[Result]) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for result in (result for result in results if not result.spec.attack):
        left.plot(
            list(result.accuracy_by_round),
            list(result.accuracy_by_round.values()),
            color=BLUE,
            alpha=0.5,
        )
    left.set(
        title="Clean runs", xlabel="Round", ylabel="Accuracy on the cohort's data", ylim=(0, 1)
    )
    left.xaxis.set_major_locator(MaxNLocator(integer=True))
    for profile, colour in (("off", RED), ("paper", GREY), ("default", BLUE)):
        trials = [r for r in results if r.spec.attack and r.spec.profile == profile]
        if trials:
            attacks = [str(r.spec.attack) for r in trials]
            right.scatter(
                [r.success or 0 for r in trials], attacks, color=colour, alpha=0.6, label=profile
            )
            right.legend(title="Defence")
    right.set(title="Released models", xlabel="Attack success", xlim=(-0.03, 1.03))
    return figure


def _incident(result: Result, clean: Result) -> Figure:
    baselines = [name for name, baseline in result.shadows.items() if baseline.scores][:2]
    figure = Figure(figsize=(3.2 * (3 + len(baselines)), 3.2), layout="constrained")
    scan, *audits, splice = figure.subplots(1, 3 + len(baselines))
    scan.bar(range(len(result.weight_change)), result.weight_change, color=RED)
    scan.set(title="Paper's scan", xlabel="Label", ylabel="Change in total weight")
    _evidence(audits[0], "default", result.scores, clean.scores)
    for axes, name in zip(audits[1:], baselines, strict=True):
        on_clean = clean.shadows[name].scores if name in clean.shadows else []
        _evidence(axes, name, result.shadows[name].scores, on_clean)
    cuts = [point.cut for point in result.curve]
    splice.plot(
        cuts, [point.accuracy for point in result.curve], ".-", color=BLUE, label="Accuracy"
    )
    splice.plot(
        cuts, [point.success for point in result.curve], ".-", color=RED, label="Attack success"
    )
    splice.set(title="Splices", xlabel="Layers kept from the suspect", ylim=(0, 1.02))
    splice.legend()
    for axes in figure.axes:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(f"{result.spec.attack}, target label {result.spec.target}")
    return figure


def _evidence(axes: Axes, name: str, attacked: Sequence[Score], clean: Sequence[Score]) -> None:
    for scores, shift, colour, text in (
        (attacked, -0.2, RED, "Attacked"),
        (clean, 0.2, GREY, "Clean"),
    ):
        evidence = {s.label + shift: s.evidence for s in scores if s.label is not None}
        axes.bar(list(evidence), list(evidence.values()), 0.4, color=colour, label=text)
    axes.set(title=f"Audit: {name}", xlabel="Label", ylabel="Evidence")
    axes.legend()
