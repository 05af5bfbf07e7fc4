"""What the scan and the audit cost one client, beside its training, and how fast commands start."""

import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.ports import Reference
from fedwarden.client.training import pick_device
from fedwarden.common.secure_sum import scale
from fedwarden.lab import datasets, models
from fedwarden.lab.processes import COMMAND, found_locally

ROUNDS, INVITED, AUDITS = 20, 0.5, 2  # The paper's setting, with the default schedule.


def timed(function, *arguments):
    started = time.perf_counter() if torch.cuda.is_available() else time.process_time()
    result = function(*arguments)
    return result, (
        time.perf_counter() if torch.cuda.is_available() else time.process_time()
    ) - started


def costs(charter, labels):
    """Seconds for an epoch on 6,000 images, a scan and an audit, after five rounds of training."""
    data = datasets.load("bundled")[0].subset(slice(6000))
    brightness = data.pixels.flatten(1).float().mean(1).argsort().argsort() * (labels // 10) // 6000
    data = replace(data, labels=data.labels + 10 * brightness)

    def make_task(_):
        network = models.paper_network((1, 28, 28), labels, 1 / 8)
        return Task(network.to(memory_format=torch.channels_last), data)

    learner, references = TorchLearner(make_task, "a", charter, pick_device("auto")), []
    model = learner.starting_model(reseed=False)
    for number in range(1, 6):
        references.insert(0, Reference(number - 1, model, audited=number == 1))
        update, epoch = timed(learner.train, model, number, 0, ())
        limits = scale.ranges(scale.marks(scale.peaks(update, model.layout.sizes)), 1)
        model = model.advance(scale.quantise(update, model.layout.sizes, limits, 1), limits, 1)
        learner.quality(model)  # For the metrics, with or without a defence.
        _, scan = timed(learner.scan, references[0].model, model)
    _, check = timed(learner.quality, references[-1].model)
    return epoch, scan, check, timed(learner.audit, model, references)[1]


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        charter = found_locally(Path(folder), "abc", {})
        for arguments in (["--help"], ["status", f"{folder}/a"]):
            runs = []
            for _ in range(5):
                started = time.perf_counter()
                subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
                runs.append(time.perf_counter() - started)
            print(f"fedwarden {arguments[0]}: {sorted(runs)[2]:.2f} s")
    epoch, scan, check, audit = costs(charter, 10)
    print(f"An epoch on 6,000 images: {epoch:.2f} s")
    print(f"The step scan: {scan * 1000:.1f} ms, and {check * 1000:.0f} ms for its accuracy check")
    print(f"An audit of 10 labels: {audit:.2f} s; of 100 labels: {costs(charter, 100)[3]:.2f} s")
    added = ROUNDS * (scan + (1 - INVITED) * check) + AUDITS * audit
    share = added / (ROUNDS * INVITED * (epoch + check))
    print(f"From these, the defence adds {share:.0%} to a clean run")
