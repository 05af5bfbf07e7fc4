"""Your own loop: AdamW on a schedule, DataLoader workers and mixed precision.

fedwarden simulate --task examples/custom_loop.py --clients a,b,c
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

from fedwarden.client import Task
from fedwarden.client.image_folder import ImageFolder

LABELS = ["bag", "sandal", "trouser"]


def make_task(client_name: str) -> Task:
    data, holdout = ImageFolder(f"sites/{client_name}", LABELS, size=28).split()
    loader = DataLoader(data, batch_size=16, shuffle=True, num_workers=2)

    def train(model: nn.Module, round_number: int) -> None:
        device = next(model.parameters()).device  # The one that --device chose.
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.001 * 0.9**round_number)
        cuda = device.type == "cuda"
        scaler = torch.amp.GradScaler(enabled=cuda)
        model.train()
        for inputs, labels in loader:
            with torch.autocast(device.type, torch.float16 if cuda else torch.bfloat16):
                loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()

    model = nn.Sequential(
        nn.Flatten(), nn.Linear(3 * 28 * 28, 64), nn.ReLU(), nn.Linear(64, len(LABELS))
    )
    return Task(model, data, holdout, train=train)
