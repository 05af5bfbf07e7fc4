"""A task whose state_dict has every awkward kind of tensor, and whose updates are known."""

import os
import zlib

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task

SAMPLES = {"a": 20, "b": 50, "c": 130, "d": 40, "e": 10}
SIZES = {"first.weight": 1e3, "tiny": 1e-6, "half_buffer": 1.0}


class Odd(nn.Module):
    def __init__(self, labels=3):
        super().__init__()
        self.last = nn.Linear(6, labels)  # Declared first, called last.
        self.first = nn.Linear(4, 6)
        self.norm = nn.BatchNorm1d(6)
        self.twin, self.other_twin = nn.Linear(6, 6), nn.Linear(6, 6)
        self.other_twin.weight = self.twin.weight
        self.tiny = nn.Parameter(torch.zeros(50))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.frozen = nn.Parameter(torch.randn(3, 5).t(), requires_grad=False)
        self.register_buffer("half_buffer", torch.ones(4, dtype=torch.bfloat16))
        self.register_buffer("double_buffer", torch.ones(4, dtype=torch.float64))
        self.register_buffer("complex_buffer", torch.tensor([1 + 2j, 3 - 4j]))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("flags", torch.tensor([True, False, True]))
        self.register_buffer("order", torch.tensor([2**40 + 1, -7]))
        self.register_buffer("empty", torch.empty(0, 3))

    def forward(self, inputs):
        return self.last(self.other_twin(self.twin(self.norm(self.first(inputs)))))


def changes(name, round_number):
    """What a client adds to each tensor that changes."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{round_number}".encode()))
    return {
        key: SIZES.get(key, 0.01) * torch.rand(value.shape, generator=generator, dtype=value.dtype)
        for key, value in Odd().state_dict().items()
        if value.is_floating_point() or value.is_complex()
        if key not in ("frozen", "mask", "other_twin.weight")
    }


def make_task(client_name):
    def train(model, round_number):
        state = model.state_dict()
        for key, change in changes(client_name, round_number).items():
            state[key] += change.to(state[key].device)
        model.norm.num_batches_tracked += 5
        if f"{client_name}{round_number}" == os.environ.get("NAN_AT"):
            state["twin.bias"][0] = torch.nan

    size, different = SAMPLES[client_name], client_name == os.environ.get("DIFFERENT")
    data = TensorDataset(torch.randn(size, 4, generator=torch.Generator()), torch.arange(size) % 3)
    return Task(Odd(labels=4), data) if different else Task(Odd(), data, train=train)
