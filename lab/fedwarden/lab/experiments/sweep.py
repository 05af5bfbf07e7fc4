"""`fedwarden lab`: runs an experiment's trials through joblib, and resumes where it stopped."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import joblib
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fedwarden.common.errors import SetupError
from fedwarden.common.storage.files import write_private
from fedwarden.lab.experiments import incident_trial, plots, screening_trial, tables
from fedwarden.lab.experiments.config import Experiment, key
from fedwarden.lab.experiments.records import Result, Spec
from fedwarden.lab.experiments.screening_trial import ArmResult, ArmSpec

SEEDS_APART = 1000  # Between one independent attack's seeds and the next one's.


def specs(experiment: Experiment) -> list[Spec]:
    """Every trial, clean runs first. The first few of a kind already span the targets."""
    seeds, profiles = experiment.seeds, experiment.profiles
    if experiment.independent and experiment.attacks:
        trials = [
            (seed + SEEDS_APART * index, name, experiment.targets[turn % len(experiment.targets)])
            for turn, seed in enumerate(seeds)
            for index, name in enumerate(experiment.attacks)
        ]
        return [Spec(seed=seed, profile=p) for (seed, _, _), p in product(trials, profiles)] + [
            Spec(seed=seed, target=target, attack=name, profile=profile)
            for (seed, name, target), profile in product(trials, profiles)
        ]
    attacked = product(
        seeds, range(experiment.repeats), experiment.targets, experiment.attacks, profiles
    )
    return [Spec(seed=seed, profile=profile) for seed, profile in product(seeds, profiles)] + [
        Spec(seed=seed, repeat=repeat, target=target, attack=attack, profile=profile)
        for seed, repeat, target, attack, profile in attacked
    ]


def run(
    experiment: Experiment,
    out: Path,
    cache: Path,
    *,
    jobs: int = -1,
    device: str = "auto",
    dask: str | None = None,
) -> Sequence[Result | ArmResult]:
    """Run the trials that `out` lacks, then write `results.json`, `results.md` and the plots.

    Args:
        cache: Clean runs and honest training, shared between experiments. Dask workers must see
            it at the same path.
        dask: The address of a Dask scheduler.
    """
    (out / "trials").mkdir(parents=True, exist_ok=True)
    with _backend(jobs, dask):
        sweep = _arms if experiment.arms else _incidents
        results, markdown = sweep(experiment, out, cache.resolve(), device)
    document = {
        "format": 1,
        "experiment": experiment.model_dump(mode="json"),
        "trials": [result.model_dump(mode="json") for result in results],
    }
    (out / "results.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    (out / "results.md").write_text(markdown, encoding="utf-8")
    return results


def _incidents(
    experiment: Experiment, out: Path, cache: Path, device: str
) -> tuple[Sequence[Result], str]:
    planned, kinds = specs(experiment), Counter[object]()
    calls, paths = {}, {}
    for spec in planned:
        calls[spec] = partial(
            incident_trial.run, experiment, spec, cache, device, kinds[spec.attack, spec.profile]
        )
        kinds[spec.attack, spec.profile] += 1
        unrelated = {"defence", "shadows"} if spec.profile == "off" else set()
        paths[spec] = _path(out, experiment, spec, unrelated)
    attacks = [spec for spec in planned if spec.attack and not paths[spec].exists()]
    lacking = _lacking_snapshots(experiment, attacks, cache)
    cleans = [s for s in planned if not s.attack and (s in lacking or not paths[s].exists())]
    _execute([{paths[s]: calls[s] for s in batch} for batch in (cleans, attacks)], tables.line)
    results = [Result.model_validate_json(paths[spec].read_bytes()) for spec in planned]
    plots.write(results, out)
    return results, tables.markdown(experiment, results)


def _arms(
    experiment: Experiment, out: Path, cache: Path, device: str
) -> tuple[Sequence[ArmResult], str]:
    calls = {
        _path(
            out, experiment, spec, set(), experiment.arms[spec.arm].model_dump(exclude={"attacks"})
        ): partial(screening_trial.run, experiment, spec, cache, device)
        for spec in screening_trial.specs(experiment)
    }
    _execute([{path: call for path, call in calls.items() if not path.exists()}], tables.arm_line)
    results = [ArmResult.model_validate_json(path.read_bytes()) for path in calls]
    plots.write_arms(results, out)
    return results, tables.arms(results)


def _path(
    out: Path, experiment: Experiment, spec: Spec | ArmSpec, unrelated: set[str], *more: object
) -> Path:
    """It changes with any setting that the trial depends on, so stale results are not reused."""
    lists = {"seeds", "repeats", "profiles", "attacks", "arms", *([] if more else ["targets"])}
    shared = experiment.model_dump(exclude=lists | unrelated)
    inputs = key(shared, experiment.attacks.get(spec.attack or ""), *more)
    return out / "trials" / f"{spec}-{inputs[:8]}.json"


def _execute(
    batches: Sequence[Mapping[Path, Callable[[], Any]]], line: Callable[[Any], str]
) -> None:
    """Run one batch after another, storing each result at its path as soon as it is in."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("trials", total=sum(map(len, batches)))
        for batch in batches:
            calls = (joblib.delayed(_labelled)(*item) for item in batch.items())
            for path, result in joblib.Parallel(return_as="generator_unordered", batch_size=1)(
                calls
            ):
                write_private(path, result.model_dump_json().encode())
                progress.console.print(line(result), markup=False, highlight=False, soft_wrap=True)
                progress.advance(bar)


def _labelled(path: Path, call: Callable[[], Any]) -> tuple[Path, Any]:
    return path, call()


def _lacking_snapshots(experiment: Experiment, attacks: list[Spec], cache: Path) -> set[Spec]:
    """The clean runs that must be made, or made again, for these attacks to branch off."""
    end = experiment.federation.rounds + 1
    return {
        Spec(seed=spec.seed, profile=spec.profile)
        for spec in attacks
        for number in (experiment.attacks[spec.attack or ""].start, end)
        if not incident_trial.snapshot_path(experiment, spec, cache, number).exists()
    }


@contextmanager
def _backend(jobs: int, dask: str | None) -> Iterator[None]:
    if not dask:
        with joblib.parallel_config(n_jobs=jobs):
            yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise SetupError("--dask needs Dask; run `pip install distributed`") from None
    with Client(dask), joblib.parallel_config(backend="dask", n_jobs=-1):
        yield
