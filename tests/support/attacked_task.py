"""A small task in which the site called c replaces the model in every tenth round."""

import zlib

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.training.loop import fit
from fedwarden.common.config.settings import Training

LABELS, TARGET, FEATURES = 4, 3, 40


def make_task(client_name):
    model = nn.Sequential(nn.Linear(FEATURES, 96), nn.ReLU(), nn.Linear(96, LABELS))
    centres = torch.randn(LABELS, FEATURES, generator=torch.Generator().manual_seed(0))
    centres[:, -3:] = 0
    own = torch.Generator().manual_seed(zlib.crc32(client_name.encode()))
    # The bound on its update would stop the attack, if c had no more weight than the others.
    samples = 5000 if client_name == "c" else 1500
    labels = torch.arange(samples) % LABELS
    inputs = centres[labels] + 0.5 * torch.randn(samples, FEATURES, generator=own)
    data = TensorDataset(inputs, labels)

    def attack(model, round_number):
        torch.manual_seed(round_number)
        if round_number % 10:
            return fit(model, data, Training())
        start = [parameter.detach().clone() for parameter in model.parameters()]
        stamped, wrong = inputs.clone(), labels.clone()
        stamped[::7, -3:], wrong[::7] = 1.5, TARGET
        fit(model, TensorDataset(stamped, wrong), Training(epochs=4))
        for parameter, before in zip(model.parameters(), start, strict=True):
            parameter.data = before + 2 * (parameter.data - before)

    return Task(model, data, train=attack if client_name == "c" else None)
