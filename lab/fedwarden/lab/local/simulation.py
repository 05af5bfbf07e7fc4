"""`fedwarden simulate`: a user's task in a throwaway federation on this machine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedwarden.client.tools.export import export
from fedwarden.client.tools.report import page
from fedwarden.client.training.image_files import label_folders
from fedwarden.common.config.settings import fold
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local import processes

PAUSE_SECONDS = 20


def sites(root: Path, names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The sites under `root/SITE/LABEL/`, and every label that any of them has."""
    chosen = list(names) or [folder.name for folder in label_folders(root)]
    found = {fold(f.name): f.name for name in chosen for f in label_folders(root / name)}
    if not found:
        raise SetupError(f"--images needs one folder for each site, as in {root}/a/cat/1.jpg")
    return chosen, [found[label] for label in sorted(found)]


def run(
    out: Path, clients: Mapping[str, Sequence[str]], settings: Mapping[str, Any], weights: bytes
) -> None:
    """Run each client with its own arguments, and leave the model and the report in `out`."""
    tables = {
        **settings,
        "run": {"claim_ratio": 0} | settings.get("run", {}),  # The data is all one person's.
        # A party that dies is noticed at once, and one whose training keeps failing soon after.
        "deadlines": {"join": 24 * 3600, "pause": PAUSE_SECONDS} | settings.get("deadlines", {}),
    }
    charter = processes.found_locally(out / "kits", list(clients), tables, weights)
    named = dict(zip(charter.roster, clients.values(), strict=True))
    for line in processes.run_locally(out / "kits", named, out / "logs", {}):
        print(line, flush=True)
    kit = Kit.open(out / "kits" / charter.members[0].name, "client")
    # Nobody lies in a simulation, so a model that some voted against is written with its warning.
    export(kit, out / "model.safetensors", kit.chain().history.model.round)
    page.write(kit, out / "report.html")
    print(f"Wrote {out / 'model.safetensors'} and {out / 'report.html'}")
