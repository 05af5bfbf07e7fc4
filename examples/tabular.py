"""Tabular data: each site reads its own CSV file, with a header and a `diagnosis` column.

fedwarden simulate --task examples/tabular.py --clients a,b,c
"""

import csv
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task

DIAGNOSES = ["malignant", "benign"]
# Every site must scale a column alike, so its centre and spread are agreed, not measured.
COLUMNS = {
    "mean radius": (14, 3.5),
    "mean texture": (19, 4.3),
    "mean smoothness": (0.1, 0.014),
    "mean concavity": (0.09, 0.08),
    "mean symmetry": (0.18, 0.03),
    "worst area": (880, 570),
}


def make_task(client_name: str) -> Task:
    with Path(f"sites/{client_name}.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    centres, spreads = torch.tensor(list(COLUMNS.values())).T
    inputs = (torch.tensor([[float(row[c]) for c in COLUMNS] for row in rows]) - centres) / spreads
    labels = torch.tensor([DIAGNOSES.index(row["diagnosis"]) for row in rows])
    held = torch.arange(len(rows)) % 5 == 0
    return Task(
        model=nn.Sequential(nn.Linear(len(COLUMNS), 32), nn.ReLU(), nn.Linear(32, len(DIAGNOSES))),
        data=TensorDataset(inputs[~held], labels[~held]),
        holdout=TensorDataset(inputs[held], labels[held]),
    )
