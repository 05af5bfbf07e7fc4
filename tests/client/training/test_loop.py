"""Starting weights, the server's rate and momentum, and FedProx."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.learner import TorchLearner
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.errors import SetupError
from fedwarden.common.membership import founding
from fedwarden.common.membership.kit import WEIGHTS, Kit
from support.scripted import Scripted, federate, final_model
from support.torch_runs import DEVICE, released, run_task

DATA = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)


def test_the_run_starts_from_the_pinned_weights_and_no_others(tmp_path):
    weights = nn.Linear(4, 3).state_dict()
    founding.found(tmp_path, "abc", {}, weights=safetensors.torch.save(weights))
    kit = Kit.open(tmp_path / "a", "client")
    learner = TorchLearner(lambda _: Task(nn.Linear(4, 3), DATA), kit, DEVICE)
    start = state_dict(learner.starting_model(reseed=False))
    assert torch.equal(start["weight"], weights["weight"])
    safetensors.torch.save_file(nn.Linear(4, 3).state_dict(), kit.path / WEIGHTS)
    with pytest.raises(SetupError, match="not the file that the charter pins"):
        learner.starting_model(reseed=False)


def test_the_servers_rate_and_momentum_follow_fedavgm(kits):
    federation = federate(kits("abc", run={"server_rate": 0.5, "server_momentum": 0.9}))
    federation.run()
    expected, velocity = Scripted("a").starting_model(reseed=False).values, 0
    for number in (1, 2, 3):
        mean = np.mean([Scripted(name).update(number) for name in "abc"], axis=0)
        velocity = 0.9 * velocity + 0.5 * mean
        expected = expected + velocity
    assert final_model(federation).values == pytest.approx(expected, abs=1e-6)


def test_fedprox_acts_on_a_users_own_loop(kits):
    def train(model, round_number):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(200):
            optimiser.zero_grad()
            (0.5 * (model.bias - 1).square().sum()).backward()
            optimiser.step()

    def make_task(name):
        model = nn.Linear(4, 3)
        nn.init.zeros_(model.bias)
        return Task(model, DATA, train=train)

    made = kits("abc", run={"rounds": 1}, training={"proximal": 3}, defence={"profile": "off"})
    bias = released(run_task(made, make_task), nn.Linear(4, 3)).bias
    assert bias.tolist() == pytest.approx([1 / (1 + 3)] * 3, rel=1e-4)
