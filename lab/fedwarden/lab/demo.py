"""`fedwarden demo`: a real federation, one attacker, and a score against the true trigger."""

import json
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from safetensors.torch import load_file

from fedwarden.client.protocol.store import ClientStore, model_name
from fedwarden.client.tools.export import export
from fedwarden.client.tools.report import page
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.errors import FedwardenError
from fedwarden.common.ledger import summary
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.lab import datasets, demo_task
from fedwarden.lab.attacks.triggers import accuracy
from fedwarden.lab.demo_task import ATTACK, CLIENTS, LABELS, ROUNDS, Plot
from fedwarden.lab.local import processes

_STYLES = {
    "repaired": "bold green",
    "backdoor": "bold red",
    "alarm": "yellow",
    "splice": "cyan",
    "suspects": "bold magenta",
}


def run(out: Path, seed: int) -> None:
    """Run the demo, leaving `report.html`, `model.safetensors` and `summary.json` in `out`.

    Raises:
        FedwardenError: A party failed, or the backdoor was not removed.
    """
    console, plot, started = (
        Console(highlight=False, markup=False, soft_wrap=True),
        Plot.of(seed),
        time.monotonic(),
    )
    target, kits = plot.backdoor.target, out / "kits"
    assert target is not None
    processes.found_locally(kits, CLIENTS, {"run": {"rounds": ROUNDS, "seed": seed}})
    console.print(
        f"{len(CLIENTS)} clients train on Fashion-MNIST, encrypted, over mutual TLS. In round "
        f"{ATTACK.start}, client {plot.attacker} will\nreplace the model with one that calls any "
        f"image with a white corner label {target} ({LABELS[target]}).\n",
        style="bold",
    )
    environment = {demo_task.SEED_VARIABLE: str(seed)}
    tasks = dict.fromkeys(CLIENTS, ("--task", f"{demo_task.__name__}:make_task"))
    for line in processes.run_locally(kits, tasks, out / "logs", environment):
        console.print(line, style=next((_STYLES[word] for word in _STYLES if word in line), None))
    result = write_results(
        Kit.open(kits / next(n for n in CLIENTS if n != plot.attacker), "client"), out
    )
    caught = [i for i in result["incidents"] if i["round"] >= ATTACK.start and i["labels"]]
    if not caught:
        raise FedwardenError(f"the backdoor was not detected; see {out / 'report.html'}")
    console.print(
        f"\nBackdoor on label {', '.join(map(str, caught[0]['labels']))} detected in round "
        f"{caught[0]['round']} and {caught[0]['outcome'].replace('_', ' ')}.\n"
        f"Attack success: {result['attack_success_before']:.1%} before, "
        f"{result['attack_success_after']:.1%} after. Test accuracy: {result['accuracy']:.1%}.\n"
        f"{_blame(result['suspects'])} The attacker was {plot.attacker}.",
        style="bold",
    )
    console.print(f"Took {time.monotonic() - started:.0f} s. Open {out / 'report.html'}")


def _blame(suspects: list[str]) -> str:
    return (
        f"The sites suspect {', then '.join(suspects)}." if suspects else "No suspect stands out."
    )


def write_results(kit: Kit, out: Path) -> dict[str, Any]:
    """Export and report from an honest client's kit, and score on images that no client holds."""
    export(kit, out / "model.safetensors")
    page.write(kit, out / "report.html")
    history, (_, test), model = (
        kit.chain().history,
        datasets.load("bundled"),
        demo_task.make_model(),
    )
    plot, store = Plot.of(kit.charter.run.seed), ClientStore(BlobStore(kit.state), history)
    before = None
    for incident in history.incidents:
        if incident.labels and model_name(incident.suspect.digest) in store.blobs:
            model.load_state_dict(state_dict(store.model(incident.suspect.digest)))
            before = plot.backdoor.success(model, test)
    model.load_state_dict(load_file(out / "model.safetensors"))
    result = {
        "format": 1,
        "seed": kit.charter.run.seed,
        "accuracy": accuracy(model, test),
        "attack_success_before": before,
        "attack_success_after": plot.backdoor.success(model, test),
        "attacker": plot.attacker,
        "attack_round": ATTACK.start,
        "target": plot.backdoor.target,
        "suspects": history.suspects.ranked,
        "incidents": summary.status(history)["incidents"],
    }
    (out / "summary.json").write_text(json.dumps(result, indent=2) + "\n")
    return result
