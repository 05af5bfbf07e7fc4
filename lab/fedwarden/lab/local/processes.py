"""A federation on this machine, with each party in its own process."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import FedwardenError
from fedwarden.common.membership import founding

COMMAND = (sys.executable, "-m", "fedwarden.cli")
MARKER = "throwaway"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def found_locally(
    kits: Path, clients: Sequence[str], settings: Mapping[str, Any], weights: bytes = b""
) -> Charter:
    """Found a federation on a free port, in place of an earlier one that this function made."""
    if (kits / MARKER).exists():  # Never a folder of real kits.
        shutil.rmtree(kits)
    tables = {**settings, "coordinator": {"port": free_port()}}
    charter = founding.found(kits, clients, tables, weights=weights)
    (kits / MARKER).touch()
    return charter


def run_locally(
    kits: Path, clients: Mapping[str, Sequence[str]], logs: Path, environment: Mapping[str, str]
) -> Iterator[str]:
    """Run the `coordinator` and `client` commands, and yield the coordinator's log lines.

    Args:
        clients: Each client's own arguments, by name.

    Raises:
        FedwardenError: A party failed. The others are stopped.
    """
    threads = str(max(1, (os.cpu_count() or 1) // len(clients)))
    commands = {"coordinator": ["coordinator", str(kits / "coordinator")]} | {
        name: ["client", str(kits / name), *own] for name, own in clients.items()
    }
    logs.mkdir(exist_ok=True)
    with ExitStack() as stack:
        parties = {}
        for name, arguments in commands.items():
            parties[name] = party = subprocess.Popen(
                [*COMMAND, *arguments],
                stdout=stack.enter_context((logs / f"{name}.log").open("wb")),
                stderr=subprocess.STDOUT,
                env={
                    "OMP_NUM_THREADS": threads,
                    **os.environ,
                    "FEDWARDEN_LOG": "plain",
                    **environment,
                },
            )
            stack.callback(party.wait)
            stack.callback(party.terminate)
        progress = stack.enter_context((logs / "coordinator.log").open(encoding="utf-8"))
        running = True
        while running:
            time.sleep(0.1)
            codes = {name: party.poll() for name, party in parties.items()}
            yield from (line.rstrip() for line in progress.readlines())
            for name in (name for name, code in codes.items() if code):
                raise _failure(name, codes[name] or 0, logs, parties)
            running = None in codes.values()


def _failure(name: str, code: int, logs: Path, parties: Iterable[str]) -> FedwardenError:
    """A party's exit, with the errors that the parties logged, since those name the cause."""
    lines = (
        line
        for party in parties
        for line in (logs / f"{party}.log").read_text(errors="replace").splitlines()
    )
    causes = dict.fromkeys(line.partition("error: ")[2] for line in lines if "error: " in line)
    error = FedwardenError(
        "\n".join([f"{name} exited with code {code}; see {logs}", *list(causes)[:4]])
    )
    error.exit_code = max(code, 1)
    return error
