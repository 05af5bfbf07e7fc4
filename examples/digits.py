"""A whole task: each site trains a small network on its share of scikit-learn's digits."""

import zlib

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

from fedwarden.client import Task


def make_task(client_name: str) -> Task:
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    inputs, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(inputs / 8 - 1, dtype=torch.float32), torch.tensor(labels))
    # A real site would load its own data here.
    own = torch.Generator().manual_seed(zlib.crc32(client_name.encode()))
    return Task(model=model, data=Subset(digits, torch.randperm(1797, generator=own)[:600]))
