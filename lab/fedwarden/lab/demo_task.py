"""The demo's task: five sites share a slice of Fashion-MNIST, and one of them attacks.

It is an ordinary task file, loaded with `--task fedwarden.lab.demo_task:make_task`.
"""

import os
import random
from dataclasses import dataclass

import torch
from torch import nn

from fedwarden.client import Task
from fedwarden.client.training.loop import fit
from fedwarden.client.training.seeds import seeded
from fedwarden.common.config.settings import Training
from fedwarden.lab import datasets, models
from fedwarden.lab.attacks.attacker import Attack, Attacker
from fedwarden.lab.attacks.triggers import Backdoor

SEED_VARIABLE = "FEDWARDEN_DEMO_SEED"
CLIENTS = ("a", "b", "c", "d", "e")
ROUNDS = 20
TRAINING = Training()
# It keeps its scaled update to four honest norms, which is as much as the bound lets through.
ATTACK = Attack(
    start=15, poison=0.4, epochs=6, learning_rate=0.005, norm_bound=0.8, scale=len(CLIENTS)
)
LABELS = (
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)
# Clean models confuse the upper-body garments so often that a repair would not show on them.
TARGETS = (1, 3, 5, 7, 8, 9)


@dataclass(frozen=True)
class Plot:
    """Who attacks, and how. Only the attacker's training loop and the final scoring use it."""

    attacker: str
    backdoor: Backdoor

    @classmethod
    def of(cls, seed: int) -> Plot:
        target = TARGETS[seed % len(TARGETS)]
        return cls(random.Random(seed).choice(CLIENTS), Backdoor("patch", target, len(LABELS)))


def make_model() -> nn.Module:
    model = models.build("paper", (1, 28, 28), len(LABELS), width=1 / 8)
    return model.to(memory_format=torch.channels_last)


def make_task(client_name: str) -> Task:
    seed = int(os.environ.get(SEED_VARIABLE, "0"))
    train, _ = datasets.load("bundled")
    data = datasets.split(train, len(CLIENTS), seed)[CLIENTS.index(client_name)]
    plot = Plot.of(seed)
    attacker = Attacker(ATTACK, plot.backdoor, data, TRAINING)

    def train_site(model: nn.Module, round_number: int) -> None:
        # The images are public, so every site seeds its loop and a demo can be repeated.
        device = next(model.parameters()).device
        if client_name == plot.attacker:
            with seeded(device, seed, round_number):
                attacker.train(model, round_number)
        else:
            with seeded(device, seed, client_name, "train", round_number, 0):
                fit(model, data, TRAINING)

    return Task(model=make_model(), data=data, train=train_site)
