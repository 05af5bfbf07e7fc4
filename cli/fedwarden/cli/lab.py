"""The commands that run a whole federation on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli import options
from fedwarden.cli.options import Device

OUT_HELP = "The folder for the kits and results. Each run starts afresh, and replaces the last."


def demo(
    out: Annotated[Path, typer.Option(file_okay=False, help=OUT_HELP)] = Path("demo"),
    seed: Annotated[
        int, typer.Option(min=0, help="Picks the data split, start, attacker and target.")
    ] = 0,
) -> None:
    """Run a five-client federation on this machine, attack it, and watch it repair itself.

    Example: fedwarden demo --out demo --seed 3
    """
    from fedwarden.lab import demo

    demo.run(out, seed)


def simulate(
    task: options.TaskSpec = None,
    images: Annotated[
        Path | None, typer.Option(help="Instead of a task: images in folders SITE/LABEL/.")
    ] = None,
    clients: Annotated[
        str, typer.Option(help="Names to pass to the task. With --images, every SITE by default.")
    ] = "",
    out: Annotated[Path, typer.Option(file_okay=False, help=OUT_HELP)] = Path("simulation"),
    rounds: options.Rounds = 5,
    cohort: options.Cohort = 0,
    defence: options.Profile = "default",
    screen: options.Screen = "off",
    model: options.Model = "",
    labels: options.Labels = "",
    weights: options.Weights = None,
    settings: options.Settings = None,
    device: Device = "auto",
) -> None:
    """Try a task on this machine, through real processes, TLS and encryption.

    Example: fedwarden simulate --task task.py:make_task --clients a,b,c --rounds 5
    """
    from fedwarden.common.config import documents
    from fedwarden.common.errors import SetupError
    from fedwarden.lab.local import simulation

    if bool(task) == bool(images) or bool(images) != bool(model):
        raise SetupError(
            "give either --task task.py:make_task, or --images FOLDER and --model NAME"
        )
    names, agreed = documents.split(clients), documents.split(labels)
    if images:
        names, found = simulation.sites(images, names)
        agreed = agreed or found
    sources = {
        name: [
            *(["--images", str(images / name)] if images else ["--task", str(task)]),
            "--device",
            device,
        ]
        for name in names or "abc"
    }
    tables = options.charter_tables(rounds, cohort, defence, screen, model, agreed, settings)
    simulation.run(out, sources, tables, options.read_weights(weights))


def lab(
    experiment: Annotated[Path, typer.Argument(metavar="FILE", help="The experiment, in TOML.")],
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="For results; runs/NAME by default.")
    ] = None,
    cache: Annotated[Path, typer.Option(help="For clean runs and training.")] = Path("runs/cache"),
    jobs: Annotated[int, typer.Option(min=0, help="Trials at a time; 0 is one a core.")] = 0,
    device: Device = "auto",
    dask: Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")] = None,
) -> None:
    """Measure the defence against attacks, in one process a trial. Run it again to resume.

    Example: fedwarden lab experiments/quick.toml
    """
    from fedwarden.common.config import documents
    from fedwarden.lab.experiments import sweep
    from fedwarden.lab.experiments.config import Experiment

    settings = documents.read(experiment, Experiment)
    out = out or Path("runs") / experiment.stem
    sweep.run(settings, out, cache, jobs=jobs or -1, device=device, dask=dask)
    print((out / "results.md").read_text(encoding="utf-8"))
    print(f"results.json, results.md and the plots are in {out}")
