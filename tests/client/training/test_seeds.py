"""Nobody who lacks a site's key can predict the random numbers that it trains with."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.training.seeds import privately_seeded
from support.torch_runs import DEVICE

DATA = TensorDataset(torch.randn(64, 4), torch.arange(64) % 3)


def add_noise(model, round_number):
    model[0].weight.data += torch.randn_like(model[0].weight)


def impostor(made):
    """Everything that is public about site a, with another member's private keys."""
    return replace(made["b"].identity(), name="a")


def update(kit, train=None, *, reseed=False, height=2):
    def make_task(name):
        torch.manual_seed(42)  # The task file is the same at every site, so this is public too.
        return Task(nn.Sequential(nn.Linear(4, 3), nn.Dropout()), DATA, train=train)

    learner = TorchLearner(make_task, kit, DEVICE)
    model = learner.starting_model(reseed=reseed)
    learner.follow(kit.charter, height)
    return learner.train(model, 1, 0, ())


@pytest.mark.parametrize("reseed", [False, True])
@pytest.mark.parametrize("train", [None, add_noise])
def test_knowing_the_charter_the_task_and_the_data_does_not_give_the_update(kits, train, reseed):
    made = kits("abc")
    other, own = impostor(made), update(made["a"], train, reseed=reseed)
    assert np.array_equal(own, update(made["a"], train, reseed=reseed))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(made["a"]), "identity", lambda _: other)
        assert not np.allclose(own, update(made["a"], train, reseed=reseed))


def test_a_retry_from_the_same_model_gets_new_noise(kits):
    kit = kits("abc")["a"]
    assert not np.allclose(update(kit, add_noise, height=2), update(kit, add_noise, height=4))


def test_a_gpu_that_the_client_did_not_pick_gets_a_private_seed_too(kits, monkeypatch):
    made, given, in_force = kits("abc"), [], []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", given.append)

    def make_task(name):
        return Task(nn.Linear(4, 3), DATA, train=lambda *_: in_force.append(given[-1]))

    for identity in (made["a"].identity(), impostor(made)):
        monkeypatch.setattr(type(made["a"]), "identity", lambda _, identity=identity: identity)
        learner = TorchLearner(make_task, made["a"], torch.device("cpu"))
        model = learner.starting_model(reseed=False)
        learner.audit(model, [])
        learner.train(model, 1, 0, ())
    assert len(set(in_force)) == 2


def test_the_cpus_numbers_are_sound_and_do_not_follow_from_a_32_bit_seed():
    outside = torch.get_rng_state()
    with privately_seeded(torch.device("cpu"), bytes(32)):
        seed, drawn = torch.initial_seed(), torch.randn(20_000)
    assert torch.equal(torch.get_rng_state(), outside)
    assert (float(drawn.mean()), float(drawn.std())) == pytest.approx((0, 1), abs=0.03)
    guess = torch.randn(20_000, generator=torch.Generator().manual_seed(seed))
    assert not (guess == drawn).any()
