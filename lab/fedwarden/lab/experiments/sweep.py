"""`fedwarden lab`: runs an experiment's trials through joblib, and resumes where it stopped."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import joblib
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fedwarden.common.errors import SetupError
from fedwarden.common.files import write_private
from fedwarden.lab.experiments import plots, tables, trial
from fedwarden.lab.experiments.config import Experiment, key
from fedwarden.lab.experiments.records import Result, Spec


def specs(experiment: Experiment) -> list[Spec]:
    """Every trial, clean runs first. The first few of a kind already span the targets."""
    seeds, profiles = experiment.seeds, experiment.profiles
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
) -> list[Result]:
    """Run the trials that `out` lacks, then write `results.json`, `results.md` and the plots.

    Args:
        cache: Clean runs and honest training, shared between experiments. Dask workers must see
            it at the same path.
        dask: The address of a Dask scheduler.
    """
    (out / "trials").mkdir(parents=True, exist_ok=True)
    planned, kinds, cache = specs(experiment), Counter[object](), cache.resolve()
    ordinals, paths = {}, {}
    for spec in planned:
        ordinals[spec] = kinds[spec.attack, spec.profile]
        kinds[spec.attack, spec.profile] += 1
        paths[spec] = out / "trials" / f"{spec}-{_inputs(experiment, spec)}.json"
    attacks = [spec for spec in planned if spec.attack and not paths[spec].exists()]
    lacking = _lacking_snapshots(experiment, attacks, cache)
    cleans = [s for s in planned if not s.attack and (s in lacking or not paths[s].exists())]
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with _backend(jobs, dask), Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("trials", total=len(cleans) + len(attacks))
        for batch in (cleans, attacks):
            calls = (
                joblib.delayed(trial.run)(experiment, s, cache, device, ordinals[s]) for s in batch
            )
            for result in joblib.Parallel(return_as="generator_unordered", batch_size=1)(calls):
                write_private(paths[result.spec], result.model_dump_json().encode())
                progress.console.print(
                    tables.line(result), markup=False, highlight=False, soft_wrap=True
                )
                progress.advance(bar)
    results = [Result.model_validate_json(paths[spec].read_bytes()) for spec in planned]
    document = {
        "format": 1,
        "experiment": experiment.model_dump(mode="json"),
        "trials": [result.model_dump(mode="json") for result in results],
    }
    (out / "results.json").write_text(json.dumps(document, indent=1), encoding="utf-8")
    (out / "results.md").write_text(tables.markdown(experiment, results), encoding="utf-8")
    plots.write(results, out)
    return results


def _inputs(experiment: Experiment, spec: Spec) -> str:
    """Changes with any setting that the trial depends on, so that stale results are not reused."""
    unrelated = {"seeds", "targets", "repeats", "profiles", "attacks"}
    if spec.profile == "off":
        unrelated |= {"defence", "shadows"}
    return key(experiment.model_dump(exclude=unrelated), experiment.attacks.get(spec.attack or ""))[
        :8
    ]


def _lacking_snapshots(experiment: Experiment, attacks: list[Spec], cache: Path) -> set[Spec]:
    """The clean runs that must be made, or made again, for these attacks to branch off."""
    end = experiment.federation.rounds + 1
    return {
        Spec(seed=spec.seed, profile=spec.profile)
        for spec in attacks
        for number in (experiment.attacks[spec.attack or ""].start, end)
        if not trial.snapshot_path(experiment, spec, cache, number).exists()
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
