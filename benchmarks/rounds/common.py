"""What each framework's round has in common: the updates, the check and the report."""

import json
import sys
import time

import numpy as np


def measure(prepare):
    """Time one round, from tensors to bytes and back, for the sizes and cohort in the arguments.

    `prepare(sizes, clients)` does what is done once in a run, and returns the round: a function
    from a function for each client's update to the average and the bytes sent up and down.
    """
    sizes, clients = json.loads(sys.argv[1]), int(sys.argv[2])
    rng = np.random.default_rng(0)
    shared = [0.01 * rng.standard_normal(size, np.float32) for size in sizes]
    one_round = prepare(sizes, clients)
    started = time.process_time()
    average, up, down = one_round(lambda client: [(1 + client % 2) * part for part in shared])
    seconds = time.process_time() - started
    exact = np.concatenate(shared) * np.mean([1 + client % 2 for client in range(clients)])
    error = np.linalg.norm(np.concatenate(average) - exact) / np.linalg.norm(exact)
    assert error < 0.05, f"the average is off by {error:.1%}"
    print(
        json.dumps(
            {"cpu": seconds, "bytes": (up + down) / clients / len(exact), "error": float(error)}
        )
    )
