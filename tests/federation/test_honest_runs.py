"""The bound and the alarm rules cost an honest study nothing against plain FedAvg."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Training
from fedwarden.lab.local.federation import Federation

ROUNDS, PERIOD, LABELS, FEATURES = 12, 7, 5, 30
CENTRES = 0.4 * torch.randn(LABELS, FEATURES, generator=torch.Generator().manual_seed(0))


def draw(count, seed, skew):
    rng = np.random.default_rng(seed)
    labels = torch.tensor(rng.choice(LABELS, count, p=rng.dirichlet([skew] * LABELS)))
    return CENTRES[labels] + torch.tensor(rng.normal(size=(count, FEATURES))).float(), labels


def task(count, seed, skew):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, LABELS))
    data = TensorDataset(*draw(count, seed, skew))

    def train(model, number):  # A warm-up, a cosine decay, and a restart.
        torch.manual_seed(number)
        decay = (1 + math.cos(math.pi * ((number - 1) % PERIOD) / PERIOD)) / 2
        fit(model, data, Training(learning_rate=0.05 * min(1, number / 3) ** 3 * decay))

    return Task(model, data, train=train)


def fedavg(tasks):
    model, total = copy.deepcopy(tasks[0].model), sum(len(t.data) for t in tasks)
    for number in range(1, ROUNDS + 1):
        average = 0
        for site in tasks:
            site.train(local := copy.deepcopy(model), number)
            average += len(site.data) / total * parameters_to_vector(local.parameters()).detach()
        vector_to_parameters(average, model.parameters())
    return model


@pytest.mark.parametrize("skew", [pytest.param(100, marks=pytest.mark.long), 0.3])
@pytest.mark.parametrize("sizes", [(400,) * 5, (40, 60, 150, 800, 4000)], ids=["even", "100 times"])
def test_accuracy_is_that_of_plain_fedavg_and_no_round_is_lost(kits, sizes, skew):
    made = kits(run={"rounds": ROUNDS, "claim_ratio": 0})
    tasks = {name: task(size, ord(name), skew) for name, size in zip(made, sizes, strict=True)}
    model, (inputs, labels) = fedavg(list(tasks.values())), draw(5000, 0, 1e6)
    plain = (model(inputs).argmax(1) == labels).float().mean().item()
    cpu = torch.device("cpu")
    federation = Federation(made, {n: TorchLearner(tasks.get, made[n], cpu) for n in made})
    federation.run()
    federation.learners["a"].adapter.load(federation.model("a"))
    model = tasks["a"].model
    assert plain > 0.6
    assert (model(inputs).argmax(1) == labels).float().mean().item() == pytest.approx(
        plain, abs=0.003
    )
    assert list(federation.history.lineage.cohorts) == list(range(1, ROUNDS + 1))
    assert {incident.outcome for incident in federation.history.incidents} <= {"cleared"}
