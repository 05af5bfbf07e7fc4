"""What the scan and the audit cost one client, beside its training, and how fast commands start."""

import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.model.advance import advance
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.training.devices import pick_device
from fedwarden.common.membership.kit import Kit
from fedwarden.common.secure_sum import quantisation
from fedwarden.lab import datasets, models
from fedwarden.lab.local.processes import COMMAND, found_locally

ROUNDS, INVITED, AUDITS = 20, 0.5, 2  # The paper's setting, with the default schedule.


def timed(function, *arguments):
    """Every function timed here ends by copying its result off the GPU, which waits for it."""
    clock = time.perf_counter if torch.cuda.is_available() else time.process_time
    started = clock()
    return function(*arguments), clock() - started


def costs(kit, labels, width):
    """Seconds for an epoch on 6,000 images, a scan and an audit, after five rounds of training."""
    data = datasets.load("bundled")[0].subset(slice(6000))
    brightness = data.values.flatten(1).float().mean(1).argsort().argsort() * (labels // 10) // 6000
    data = replace(data, labels=data.labels + 10 * brightness)

    def make_task(_):
        network = models.paper_network((1, 28, 28), labels, width)
        return Task(network.to(memory_format=torch.channels_last), data)

    learner, references = TorchLearner(make_task, kit, pick_device("auto")), []
    model = learner.starting_model(reseed=False)
    for number in range(1, 6):
        references.insert(0, Reference(number - 1, model, audited=number == 1))
        update, epoch = timed(learner.train, model, number, 0, ())
        units = quantisation.units_for(quantisation.peaks(update, model.layout.sizes).astype(float))
        model = advance(
            model, quantisation.quantise(update, model.layout.sizes, 1 / units), units, 1
        )
        learner.quality(model)  # For the metrics, with or without a defence.
        _, scan = timed(learner.scan, references[0].model, model)
    _, check = timed(learner.quality, references[-1].model)
    audits = [timed(learner.audit, model, references)[1] for _ in range(3)]
    return epoch, scan, check, median(audits)


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        found_locally(Path(folder), "abc", {})
        for arguments in (["--help"], ["status", f"{folder}/a"]):
            runs = []
            for _ in range(5):
                started = time.perf_counter()
                subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
                runs.append(time.perf_counter() - started)
            print(f"fedwarden {arguments[0]}: {median(runs):.2f} s")
        table(Kit.open(Path(folder, "a"), "client"))


def table(kit):
    print("\n| Width | Epoch | Norm scan | Its accuracy check | Audit, 10 labels | 100 | Added |")
    print("|---" * 7 + "|")
    for width in (1 / 8, 1) if torch.cuda.is_available() else (1 / 8,):
        epoch, scan, check, audit = costs(kit, 10, width)
        added = ROUNDS * (scan + (1 - INVITED) * check) + AUDITS * audit
        print(
            f"| {width:g} | {epoch:.2f} s | {scan * 1000:.1f} ms | {check * 1000:.0f} ms "
            f"| {audit:.2f} s | {costs(kit, 100, width)[3]:.2f} s "
            f"| {added / (ROUNDS * INVITED * (epoch + check)):.0%} |",
            flush=True,
        )
