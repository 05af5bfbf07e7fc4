"""The `fedwarden` command, in real processes."""

import json
import os
import subprocess
import time
from pathlib import Path

from fedwarden.lab.local.processes import COMMAND, free_port

ROOT = Path(__file__).parents[2]


def fedwarden(*arguments, expect=0, **options):
    """Run a command to its end, and return all that it printed."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        **options,
    )
    assert done.returncode == expect, done.stdout
    assert "Traceback" not in done.stdout
    return done.stdout


def init(folder, *options, clients="a,b,c"):
    fedwarden("init", folder, "--clients", clients, "--port", free_port(), *options)
    return folder


def status(kit):
    return json.loads(fedwarden("status", kit, "--json"))


class Parties:
    """Background commands, which end with the `with` block at the latest."""

    def __init__(self, logs):
        self.logs, self.processes = logs, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def start(self, name, *arguments, **environment):
        with (self.logs / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [*COMMAND, *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=os.environ | environment,
            )

    def start_party(self, folder, name, task, **environment):
        role = ["coordinator"] if name == "coordinator" else ["client", "--task", task]
        self.start(name, *role, folder / name, **environment)

    def start_all(self, folder, task, clients="abc", **environment):
        for name in ["coordinator", *clients]:
            self.start_party(folder, name, task, **environment)

    def log(self, name):
        return (self.logs / f"{name}.log").read_text()

    def wait_for(self, name, text):
        while text not in self.log(name):
            assert self.processes[name].poll() is None or text in self.log(name), self.log(name)
            time.sleep(0.02)

    def wait(self, **expected):
        """Wait for all, which must exit 0 unless `expected` says otherwise."""
        for name, process in self.processes.items():
            assert process.wait(800) == expected.get(name, 0), self.log(name)
            assert "Traceback" not in self.log(name)
