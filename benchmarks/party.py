"""A coordinator, or several clients, over real gRPC and TLS, with training left out.

It prints its wall time, CPU time and memory at the end of each round.
"""

import asyncio
import json
import logging
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fedwarden.client.defence.default import norm_scan
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.layout import Layout, Slot
from fedwarden.client.model.quality import Measurement
from fedwarden.client.transport import runner
from fedwarden.common.ledger import metrics
from fedwarden.common.membership.kit import Kit
from fedwarden.common.monitoring.monitor import Observer
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.transport.service import serve


class Meter(Observer):
    def certified(self, history, rounds):
        if rounds:
            status = dict(
                line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
            )
            now, peak = (int(status[key].split()[0]) >> 10 for key in ("VmRSS", "VmHWM"))
            row = {"wall": time.monotonic(), "cpu": time.process_time(), "now": now, "peak": peak}
            print(json.dumps(row), flush=True)


class Untrained:
    """Sends the same random update in every round, and runs the real scan."""

    samples, rule, description = 100, None, pb.Task()

    def __init__(self, name, sizes):
        self.sizes, rng = sizes, np.random.default_rng(zlib.crc32(name.encode()))
        self.update = rng.standard_normal(sum(sizes), np.float32)

    def follow(self, charter, height):
        pass

    def starting_model(self, *, reseed):
        slots = (
            Slot(names=(f"w{n}",), shape=(size,), dtype="float32", kind="parameter", layer=n)
            for n, size in enumerate(self.sizes)
        )
        values = np.random.default_rng(0).standard_normal(sum(self.sizes), np.float32)
        return Checkpoint(
            Layout(slots=slots, head=None), values, np.empty(0, np.uint8), np.empty((0, 0))
        )

    def train(self, *_):
        return self.update

    def local_state(self):
        return b""

    def measure(self, model):
        return {
            name: Measurement(metrics.weighted(0.5, 2), {name: 0.5})
            for name in ("accuracy", "loss")
        }

    def scan(self, before, after):
        return norm_scan.scan(after, 2)


def main(folder, sizes, *names):
    logging.disable(logging.WARNING)
    if not names:
        asyncio.run(serve(Kit.open(Path(folder, "coordinator"), "coordinator"), None, [Meter()]))
        return

    def client(name):
        observers = [Meter()] if name == names[0] else []
        kit, learner = Kit.open(Path(folder, name), "client"), Untrained(name, json.loads(sizes))
        runner.run(kit, learner, 600, None, observers)

    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(client, names))


if __name__ == "__main__":
    main(*sys.argv[1:])
