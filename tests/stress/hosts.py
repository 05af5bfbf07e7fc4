"""Follows docs/separate-hosts.md word for word, on hosts that share no folder: `make hosts`."""

import shutil
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

from stress.network import Network
from support.commands import ROOT, status
from support.manual import blocks

SITES = ["a", "b", "c"]


def main():
    request, found, serve, join, train, collect, admit, amend = blocks("separate-hosts.md")
    with (
        tempfile.TemporaryDirectory() as folder,
        Network(root := Path(folder), ["server", "admin", *SITES, "d"]) as network,
    ):

        def ask(site):
            shutil.copy(ROOT / "tests/support/attacked_task.py", root / site / "task.py")
            network.do(site, request.replace("--name a", f"--name {site}"))
            shutil.copy(root / site / "kit/request.toml", root / f"admin/{site}.toml")

        def train_at(sites, newcomers):
            started = network.log("server").count("listening")
            parties = {"server": network.start("server", serve)}
            while network.log("server").count("listening") == started:
                assert parties["server"].poll() is None, network.log("server")
                time.sleep(0.1)
            for site in newcomers:
                shutil.copy(root / "admin/study/bulletin.toml", root / site)
                network.do(site, join)
            parties |= {site: network.start(site, train) for site in sites}
            for host, process in parties.items():
                network.finish(host, process)

        (root / "server.log").touch()
        for site in SITES:
            ask(site)
        network.do("admin", found)
        shutil.move(root / "admin/study/coordinator", root / "server/kit")
        train_at(SITES, newcomers=SITES)

        ask("d")
        network.do("admin", admit)
        for host in ("server", *SITES):
            shutil.copy(root / "admin/study/bulletin.toml", root / host)
            network.do(host, amend)
        train_at([*SITES, "d"], newcomers=["d"])
        for site in ("a", "d"):
            network.do(site, collect)
        state = status(root / "d/kit")
        ours, theirs = (load_file(root / site / "model.safetensors") for site in "ad")
        assert (state["state"], state["members"]) == ("finished", [*SITES, "d"])
        assert all((ours[name] == theirs[name]).all() for name in ours)
        assert any(incident["labels"] for incident in state["incidents"])
        print(network.log("server"), f"incidents: {state['incidents']}", sep="")


if __name__ == "__main__":
    main()
