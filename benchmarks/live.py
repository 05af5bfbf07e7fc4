"""Whole rounds between real processes: transport, votes, ledger and checkpoints included."""

import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

import peers
import shapes

from fedwarden.common.membership.kit import Kit
from fedwarden.lab.local.processes import found_locally

MAX_PROCESSES = 5


def federation(sizes, clients, rounds, **settings):
    """Each process's rows, the coordinator's first."""
    names = [f"c{number}" for number in range(clients)]
    groups = [[], *(names[first::MAX_PROCESSES] for first in range(min(clients, MAX_PROCESSES)))]
    patient = {"join": 3600, "linger": 3600, "reconnect": 600, "straggler": 3600}
    tables = {"run": {"rounds": rounds}, "defence": {"audit": False}, "deadlines": patient}
    with tempfile.TemporaryDirectory() as folder:
        found_locally(Path(folder), names, tables | settings)
        command = [sys.executable, Path(__file__).with_name("party.py"), folder, json.dumps(sizes)]
        parties = [subprocess.Popen([*command, *group], stdout=subprocess.PIPE) for group in groups]
        rows = [list(map(json.loads, party.communicate()[0].splitlines())) for party in parties]
        history = Kit.open(Path(folder, names[-1]), "client").chain().history
    assert not any(party.returncode for party in parties)
    assert (history.step.value, history.model.round) == ("finished", rounds)
    return rows


def per_round(rows, key):
    """The median over the rounds after the first, which holds the start-up."""
    return median(after[key] - before[key] for before, after in pairwise(rows))


def cpu(parties):
    return sum(per_round(rows, "cpu") for rows in parties)


def main():
    empty = federation([10], 5, 30)
    print(
        f"An empty round, 5 clients: {per_round(empty[0], 'wall'):.3f} s, {cpu(empty):.3f} s of CPU"
    )
    print("\n| Values | Clients | CPU a round | Cryptography | Coordinator's peak | Client's |")
    print("|---" * 6 + "|")
    million = shapes.sizes("1M")
    for factor, clients, rounds in ((1, 5, 5), (10, 5, 3), (1, 20, 3), (1, 100, 2), (100, 3, 2)):
        sizes = [factor * size for size in million]
        parties, alone = (
            federation(sizes, clients, rounds),
            peers.one_round("fedwarden", sizes, clients),
        )
        client = f"{parties[1][-1]['peak']} MiB" if clients <= MAX_PROCESSES else "-"
        print(
            f"| {sum(sizes) / 1e6:.0f}M | {clients} | {cpu(parties):.2f} s | {alone['cpu']:.2f} s "
            f"| {parties[0][-1]['peak']} MiB | {client} |",
            flush=True,
        )


def cores():
    sizes, available = [10 * size for size in shapes.sizes("1M")], os.sched_getaffinity(0)
    for count in (1, 2):
        os.sched_setaffinity(0, sorted(available)[:count])
        seconds = per_round(federation(sizes, 5, 3)[0], "wall")
        print(f"5 clients, 10M values, on {count} of the cores: {seconds:.1f} s a round")
    os.sched_setaffinity(0, available)


def screening():
    sizes = [10 * size for size in shapes.sizes("1M")]
    for _ in range(3):  # In turn, since the machine's speed drifts by more than the difference.
        sealed, screened = (
            cpu(federation(sizes, 20, 3, screening={"rule": rule})) for rule in ("off", "alignins")
        )
        print(
            f"20 clients, 10M values: {sealed:.1f} s of CPU sealed and {screened:.1f} s screened, "
            f"{screened / sealed - 1:+.0%}",
            flush=True,
        )


def memory():
    coordinator, client, *_ = federation([size // 4 for size in shapes.sizes("1M")], 3, 200)
    for name, rows in (("The coordinator", coordinator), ("A client", client)):
        print(
            f"{name}: {rows[19]['now']} MiB after round 20, {rows[199]['now']} MiB after round 200"
        )
