"""The paper profile, on models built to show what the paper describes."""

from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence.paper import PaperDetector
from fedwarden.client.training.preparation import prepare
from fedwarden.common.config.settings import Defence
from support.scripted import outcomes
from support.torch_runs import DEVICE, released, run_task

LABELS, TARGET = 10, 4
PAPER = Defence(profile="paper")


def network():
    """Feature n votes for label n. The last feature and 30 hidden units are idle."""
    model = nn.Sequential(
        nn.Linear(11, 11), nn.ReLU(), nn.Linear(11, 40), nn.ReLU(), nn.Linear(40, LABELS)
    )
    for layer, gain in zip(model[::2], (1, 1, 8), strict=True):
        nn.init.zeros_(layer.bias)
        layer.weight.data = gain * torch.eye(*layer.weight.shape)
    model[2].weight.data[10] = 0
    model[4].weight.data[:, 10:] = -1  # Idle weights, which a backdoor can give up.
    return model


def plant(model, share=1.0):
    """The last feature now excites the idle units, and the target stops resisting them."""
    model[2].weight.data[10:, 10] += 1 / share
    model[4].weight.data[TARGET, 10:] += 1 / share


def data():
    labels = torch.arange(200) % LABELS
    noise = 0.02 * torch.rand(200, 11, generator=torch.Generator().manual_seed(0))
    return TensorDataset(nn.functional.one_hot(labels, 11) + noise, labels)


def test_the_scan_flags_only_a_low_outlier_beyond_the_radius():
    before = prepare(Task(network(), data()), DEVICE).adapter.snapshot()
    for change, labels in ((-4.9, ()), (-5.1, (TARGET,)), (20, ())):
        after = replace(before, values=before.values.copy())
        after.head[TARGET, TARGET] += change
        assert PaperDetector(PAPER).scan(before, after).labels == labels


def test_the_published_steps_find_and_splice_out_such_a_backdoor(kits):
    def make_task(name):
        def train(model, round_number):
            if (name, round_number) == ("c", 2):
                plant(model, share=1 / 3)

        return Task(network(), data(), train=train, input_range=(0, 1))

    federation = run_task(kits("abc", defence={"profile": "paper"}), make_task)
    assert outcomes(federation.history) == [(2, (TARGET,), "repaired")]
    assert (federation.history.incidents[0].cause, federation.history.incidents[0].splice.cut) == (
        "alarm",
        1,
    )
    inputs, labels = data().tensors
    inputs[:, 10] = 1
    planted = network()
    plant(planted)
    assert (planted(inputs).argmax(1) == TARGET).all()
    assert torch.equal(released(federation, network())(inputs).argmax(1), labels)
