"""Models built from awkward parts come out of a run as they would from plain FedAvg."""

import copy
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedwarden.client import Task
from fedwarden.client.tools.export import export
from fedwarden.client.training.wrappers import unwrapped
from fedwarden.common.ledger.sums import Sums
from support.torch_runs import run_task, save

WIDTH, ROUNDS, SIZES = 6, 3, {"a": 40, "b": 60, "c": 100}
SCALES = torch.tensor([1e-5, 1e-3, 1, 30, 1e3, 1e5])  # Raw features.


class Tracker(nn.Module):
    """Extra state that is handed out as a copy, and steers the model."""

    def __init__(self):
        super().__init__()
        self.level = 0.0

    def forward(self, x):
        self.level += 0.1 * (x.abs().mean().item() - self.level) * self.training
        return x / (1 + self.level)

    def get_extra_state(self):
        return torch.tensor([self.level])

    def set_extra_state(self, state):
        self.level = state.item()


class StartsFromData(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("seed", torch.tensor(2**60 + 1))

    def forward(self, x):
        if self.training and not self.ready:
            self.shift.data, self.ready = -x.mean(0).detach(), ~self.ready
        return x + self.shift


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


PARTS = [
    tied,
    Tracker,
    StartsFromData,
    lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.PReLU()),
]


def build(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    parts = [part() for part in chance.sample(PARTS, 4)]
    norm = nn.BatchNorm1d(WIDTH, eps=1e-20, momentum=chance.choice([0.5, 1.0, None]))
    return nn.Sequential(norm, *parts, nn.Linear(WIDTH, 1))


def site(name):
    own = torch.Generator().manual_seed(ord(name))
    inputs = torch.randn(SIZES[name], WIDTH, generator=own) + 1
    return TensorDataset(inputs * SCALES, inputs.sum(1, keepdim=True).sin())


def epoch(model, data):
    optimiser, device = (
        torch.optim.SGD(model.train().parameters(), 0.02),
        next(model.parameters()).device,
    )
    for inputs, targets in DataLoader(data, 20):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(inputs.to(device)), targets.to(device)).backward()
        optimiser.step()


def fedavg(seed, local):
    """Each site's final state."""
    models = {name: build(seed) for name in SIZES}
    for _ in range(ROUNDS):
        for name, model in models.items():
            epoch(model, site(name))
        states = {name: copy.deepcopy(model.state_dict()) for name, model in models.items()}
        for key, first in states["a"].items():
            same = all(torch.equal(first, state[key]) for state in states.values())
            if not same and not key.startswith(local):
                mean = sum(SIZES[n] * s[key].double() for n, s in states.items()) / sum(
                    SIZES.values()
                )
                for state in states.values():
                    state[key] = (mean if first.is_floating_point() else mean.round()).to(
                        first.dtype
                    )
        for name, model in models.items():
            model.load_state_dict(states[name])
    return states


@pytest.mark.parametrize("seed", range(12))
def test_each_sites_export_is_that_of_plain_fedavg(kits, tmp_path, monkeypatch, seed):
    local = [(), ("5",), ("0", "5.bias")][seed % 3]
    wrap = [lambda m: m, nn.DataParallel, lambda m: torch.compile(m, disable=True), lambda m: m][
        seed % 4
    ]
    if seed > 8:  # As after a spoiled sum.
        monkeypatch.setattr(Sums, "signs", lambda *_: True)

    def make_task(name):
        data = site(name)
        return Task(
            wrap(build(seed)), data, train=lambda m, _: epoch(unwrapped(m), data), local=local
        )

    federation = run_task(kits("abc", run={"rounds": ROUNDS}), make_task, torch.device("cpu"))
    for name, expected in fedavg(seed, local).items():
        export(save(federation, name), tmp_path / name)
        build(seed).load_state_dict(exported := safetensors.torch.load_file(tmp_path / name))
        for key, value in expected.items():
            # The first layer sees only the data, so no rounding in the weights reaches it.
            raw = key.startswith("0.running")
            tolerances = {"rtol": 1e-4, "atol": 0} if raw else {"rtol": 1e-3, "atol": 1e-5}
            exact = {"rtol": 0, "atol": 0}
            torch.testing.assert_close(
                exported[key],
                value,
                **(tolerances if value.is_floating_point() else exact),
                msg=lambda text, key=key: f"{key}: {text}",
            )
