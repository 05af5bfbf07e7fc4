"""The demo and the experiments."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli.options import Device


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the kits and results.")] = Path("demo"),
    seed: Annotated[
        int, typer.Option(min=0, help="Picks the data split, start, attacker and target.")
    ] = 0,
) -> None:
    """Run a five-client federation on this machine, attack it, and watch it repair itself.

    Example: fedwarden demo --out demo --seed 3
    """
    from fedwarden.lab import demo

    demo.run(out, seed)


def lab(
    experiment: Annotated[Path, typer.Argument(metavar="FILE", help="The experiment, in TOML.")],
    out: Annotated[Path | None, typer.Option(help="For results; runs/NAME by default.")] = None,
    cache: Annotated[Path, typer.Option(help="For clean runs and training.")] = Path("runs/cache"),
    jobs: Annotated[int, typer.Option(min=0, help="Trials at a time; 0 is one a core.")] = 0,
    device: Device = "auto",
    dask: Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")] = None,
) -> None:
    """Measure the defence against attacks, in one process a trial. Run it again to resume.

    Example: fedwarden lab experiments/quick.toml
    """
    from fedwarden.common import documents
    from fedwarden.lab.experiments import sweep
    from fedwarden.lab.experiments.config import Experiment

    settings, _ = documents.read(experiment, Experiment)
    out = out or Path("runs") / experiment.stem
    sweep.run(settings, out, cache, jobs=jobs or -1, device=device, dask=dask)
    print((out / "results.md").read_text(encoding="utf-8"))
    print(f"results.json, results.md and the plots are in {out}")
