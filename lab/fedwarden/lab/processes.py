"""A federation on this machine, with each party in its own process."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from fedwarden.common.errors import FedwardenError

COMMAND = (sys.executable, "-m", "fedwarden.cli")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def run_locally(
    kits: Path, clients: Sequence[str], task: str, logs: Path, environment: Mapping[str, str]
) -> Iterator[str]:
    """Run the `coordinator` and `client` commands, and yield the coordinator's log lines.

    Raises:
        FedwardenError: A party failed. The others are stopped.
    """
    threads = str(max(1, (os.cpu_count() or 1) // len(clients)))
    commands = {"coordinator": ["coordinator", str(kits / "coordinator")]} | {
        name: ["client", str(kits / name), "--task", task] for name in clients
    }
    logs.mkdir(exist_ok=True)
    with ExitStack() as stack:
        parties = {}
        for name, arguments in commands.items():
            parties[name] = party = subprocess.Popen(
                [*COMMAND, *arguments],
                stdout=stack.enter_context((logs / f"{name}.log").open("wb")),
                stderr=subprocess.STDOUT,
                env={"OMP_NUM_THREADS": threads, **os.environ, **environment},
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
                log = logs / f"{name}.log"
                last = "".join(log.read_text(encoding="utf-8").splitlines()[-1:])
                raise FedwardenError(f"{name} exited with code {codes[name]} (see {log}): {last}")
            running = None in codes.values()
