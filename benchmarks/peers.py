"""One encrypted round of fedwarden, NVFlare and Flower, each in a process of its own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import shapes

# Their protobuf and TenSEAL pins conflict with ours, so each has its own environment.
PEERS = {"nvflare": ["nvflare[HE]==2.9.0", "numpy"], "flower": ["flwr==1.42.0"]}
CASES = [
    ("1M", 5),
    ("1M", 20),
    ("1M", 100),
    ("ShuffleNet", 5),
    ("ResNet-18", 5),
    ("paper CIFAR-10", 5),
]
HERE = Path(__file__).parent


def python_of(name):
    if name not in PEERS:
        return sys.executable
    folder = Path(sys.prefix) / "peers" / name
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "-q", *PEERS[name]], check=True
        )
        (folder / "installed").touch()
    return folder / "bin/python"


def one_round(name, sizes, clients):
    command = [python_of(name), HERE / f"rounds/{name}_round.py", json.dumps(sizes), str(clients)]
    # If memory runs out, the kernel is to kill this process and no other.
    done = subprocess.run(["choom", "-n", "1000", "--", *command], capture_output=True, text=True)
    if done.returncode == -signal.SIGKILL:
        return None
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def main():
    print("| Model | Values | Tensors | Clients | fedwarden | NVFlare | Ratio | Flower | Ratio |")
    print("|---" * 9 + "|")
    for model, clients in CASES:
        sizes = shapes.sizes(model)
        ours, *others = (one_round(name, sizes, clients) for name in ("fedwarden", *PEERS))
        cells = [model, f"{sum(sizes) / 1e6:.1f}M", len(sizes), clients, cost(ours)]
        for other in others:
            if not other:
                cells += ["out of memory", "-"]
                continue
            cells += [
                cost(other),
                f"{other['cpu'] / ours['cpu']:.1f}x, {other['bytes'] / ours['bytes']:.1f}x",
            ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def cost(result):
    return f"{result['cpu']:.2f} s, {result['bytes']:.1f} B"
