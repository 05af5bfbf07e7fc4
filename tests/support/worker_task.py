"""A task with its own loop, whose DataLoader forks workers while gRPC is running."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedwarden.client import Task


def make_task(client_name):
    # Sites draw different amounts of random numbers before they build the model.
    torch.manual_seed(ord(client_name))
    inputs = torch.randn(64 + ord(client_name), 8)
    data = TensorDataset(inputs, (inputs[:, 0] > 0).long())

    def train(model, round_number):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for batch, labels in DataLoader(data, 16, num_workers=2, worker_init_fn=lambda _: None):
            optimiser.zero_grad()
            logits = model(batch.to(model.bias.device)).cpu()
            nn.functional.cross_entropy(logits, labels).backward()
            optimiser.step()

    return Task(model=nn.Linear(8, 2), data=data, train=train)
