"""`make bench`: every benchmark, or those named as arguments. docs/performance.md explains them."""

import os
import sys

os.environ.update(OMP_NUM_THREADS="1", GRPC_ENABLE_FORK_SUPPORT="0")

import defence
import live
import peers

SECTIONS = {
    "peers": peers.main,
    "rounds": live.main,
    "cores": live.cores,
    "screening": live.screening,
    "memory": live.memory,
    "defence": defence.main,
}

for name in sys.argv[1:] or SECTIONS:
    print(f"\n## {name}\n", flush=True)
    SECTIONS[name]()
