"""The default defence in whole federations, on real images."""

import functools

import pytest
import torch

from fedwarden.client import Task
from fedwarden.client.protocol.store import ClientStore
from fedwarden.client.training.adapter import state_dict
from fedwarden.client.training.loop import fit
from fedwarden.client.training.seeds import seeded
from fedwarden.common.config.settings import Training
from fedwarden.lab import datasets, demo_task, models
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import Backdoor, accuracy
from fedwarden.lab.local.federation import Federation
from support.scripted import outcomes
from support.torch_runs import DEVICE, released, run_task, torch_learners

images = functools.cache(lambda: datasets.load("bundled"))


def share(name, size=1000):
    start = 1000 * "abcd".index(name)
    return images()[0].subset(slice(start, start + size))


def test_a_residual_network_with_batchnorm_and_another_trigger(kits):
    backdoor, test = Backdoor("bars", target=9, labels=10), images()[1]
    attack = Attack(start=6, poison=0.4, epochs=3, learning_rate=0.003, norm_bound=1.2, scale=3)

    def network():
        return models.resnet9((1, 28, 28), 10, 1 / 16).to(memory_format=torch.channels_last)

    def make_task(name):
        def train(model, round_number):
            with seeded(DEVICE, round_number):
                Attacker(attack, backdoor, share(name), Training()).train(model, round_number)

        return Task(network(), share(name), train=train if name == "c" else None)

    federation = run_task(kits("abc", run={"rounds": 6}), make_task)
    history, suspect = federation.history, network()
    assert outcomes(history) == [(6, (9,), "repaired")]
    store = ClientStore(federation.stores["a"].blobs, history)
    suspect.load_state_dict(state_dict(store.model(history.incidents[0].suspect.digest)))
    assert backdoor.success(suspect, test) > 0.8
    assert backdoor.success(released(federation, network()), test) < 0.05
    assert accuracy(released(federation, network()), test) > 0.75


@pytest.mark.parametrize(
    "rates",
    [
        pytest.param([0.0003, 0.001, 0.003, 0.01, 0.01], id="warm-up"),
        pytest.param(
            [0.01, 0.01, 0.01, 0.004, 0.002, 0.001, 0.001, 0.015, 0.01],
            id="restart",
            marks=pytest.mark.long,
        ),
    ],
)
def test_an_honest_learning_rate_raises_an_alarm_but_no_repair(kits, rates):
    def make_task(name):
        def train(model, round_number):
            with seeded(DEVICE, name, round_number):
                fit(model, share(name), Training(learning_rate=rates[round_number - 1]))

        return Task(demo_task.make_model(), share(name), train=train)

    history = run_task(kits("abc", run={"rounds": len(rates)}), make_task).history
    assert {incident.outcome for incident in history.incidents} == {"cleared"}
    assert history.model.round == len(rates)


@pytest.mark.long
def test_a_large_client_that_joins_late_raises_an_alarm_but_no_repair(kits):
    def make_task(name):
        return Task(demo_task.make_model(), share(name, 5000 if name == "d" else 500))

    made = kits("abcd", run={"rounds": 10, "absences": "skip", "claim_ratio": 0})
    federation = Federation(made, torch_learners(made, make_task))
    federation.stop("d")
    federation.run_to_round(9)
    federation.start("d")
    federation.run()
    assert "d" in federation.history.lineage.cohorts[9]
    assert {incident.outcome for incident in federation.history.incidents} == {"cleared"}
    assert federation.history.model.round == 10
