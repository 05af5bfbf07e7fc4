"""A run of real processes on separate hosts, with an attacker, killed and cut off: `make chaos`."""

import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from fedwarden.common.membership.kit import Kit
from fedwarden.common.monitoring import status
from stress.network import SERVER_NAME, Network
from support.commands import ROOT, fedwarden

CLIENTS = "abcde"
# Short, so that many faults outlast them.
DEADLINES = {"reconnect": 4, "straggler": 4, "linger": 1, "exchange": 15}
LONG_PARTITION = 65  # Longer than keepalives take to give a connection up.


class Chaos:
    def __init__(self, network, study, rng):
        self.network, self.study, self.rng, self.faults = network, study, rng, Counter()
        self.parties = {host: self.start(host) for host in network.hosts}
        self.states = status.follow(Kit.open(network.root / "coordinator/kit", "coordinator"))

    def start(self, host):
        client = f"client kit --wait 600 --task {ROOT}/tests/support/attacked_task.py"
        return self.network.start(host, f"fedwarden {client if host in CLIENTS else host + ' kit'}")

    def await_entries(self, count):
        goal, limit = next(self.states)["ledger_height"] + count, time.monotonic() + 300
        while next(self.states)["ledger_height"] < goal:
            for host, process in self.parties.items():
                assert process.poll() is None, self.network.log(host)
            assert time.monotonic() < limit, self.network.log("coordinator")
            time.sleep(0.02)

    def strike(self):
        rng, network = self.rng, self.network
        victims = rng.sample(network.hosts, rng.choice([1, 1, 1, 2, 3]))
        self.faults[f"during {next(self.states)['step']}"] += 1
        if rng.random() < 0.6:
            self.faults["kills"] += len(victims)
            for host in victims:
                self.parties[host].send_signal(signal.SIGKILL)
                self.parties[host].wait()
                self.parties[host] = self.start(host)
            return
        self.faults["partitions"] += 1
        for host in victims:
            network.plug(host, connected=False)
        time.sleep(LONG_PARTITION if self.faults["partitions"] == 3 else rng.uniform(0.2, 6))
        for host in victims:
            network.plug(host, connected=True)

    def end(self):
        """Shorten the run by a new charter, and let it finish."""
        fedwarden("sign", self.study, "--set", f"run.rounds={next(self.states)['round'] + 5}")
        fedwarden("apply", self.network.root / "coordinator/kit", self.study / "bulletin.toml")
        for host, process in self.parties.items():
            self.network.finish(host, process)
        return next(self.states)


def main(strikes=60, seed=0):
    with tempfile.TemporaryDirectory() as hosts, tempfile.TemporaryDirectory() as admin:
        root, study = Path(hosts), Path(admin)
        settings = [f"--set=deadlines.{name}={seconds}" for name, seconds in DEADLINES.items()]
        where = "--clients", ",".join(CLIENTS), "--host", SERVER_NAME, "--rounds", 10**6
        fedwarden("init", study, *where, *settings, "--set=run.max_failures=100")
        with Network(root, ["coordinator", *CLIENTS]) as network:
            for host in network.hosts:
                shutil.move(study / host, root / host / "kit")
            chaos = Chaos(network, study, random.Random(seed))
            for _ in range(strikes):
                chaos.await_entries(chaos.rng.randint(1, 3))
                time.sleep(chaos.rng.uniform(0, 0.2))
                chaos.strike()
            while not all((root / host / "kit/state/progress.json").exists() for host in CLIENTS):
                chaos.await_entries(1)
            chaos.await_entries(20)
            state = chaos.end()
        heads = {fedwarden("verify", root / host / "kit").split()[-1] for host in network.hosts}
    assert (state["state"], heads) == ("finished", {state["ledger_head"]})
    print(dict(sorted(chaos.faults.items())))
    print(f"incidents: {dict(Counter(incident['outcome'] for incident in state['incidents']))}")
    print(f"finished after {state['round']} rounds; all six ledgers verify, with one head")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
