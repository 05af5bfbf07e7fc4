"""Heart disease at four hospitals: one logit, and AUROC. It needs `pip install torchmetrics`.

Get the processed.*.data files from https://archive.ics.uci.edu/dataset/45 (Janosi, Steinbrunn,
Pfisterer and Detrano; CC BY 4.0), and set DATA to their folder.

DATA=heart fedwarden simulate --task examples/heart.py --clients cleveland,hungarian,switzerland,va
"""

import os

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torchmetrics.classification import BinaryAUROC

from fedwarden.client import Task

# Every site must scale a column alike, so these centres and spreads are agreed, not measured.
CENTRES, SPREADS = [53, 0.8, 3, 132, 220, 0, 1, 139, 0, 1], [9, 0.4, 1, 18, 90, 1, 1, 26, 0.5, 1]


def make_task(client_name: str) -> Task:
    rows = np.genfromtxt(f"{os.environ['DATA']}/processed.{client_name}.data", delimiter=",")
    rows = np.random.default_rng(0).permutation(rows[~np.isnan(rows[:, :10]).any(1)])
    if rows[:, 2].min() == 0:  # A common copy of Cleveland's file recodes three columns. Undo that.
        pain, ecg, well = rows[:, [2, 6, 13]].astype(int).T
        rows[:, [2, 6, 13]] = np.c_[np.take([4, 2, 3, 1], pain), (ecg + 2) % 3, 1 - well]
    inputs = torch.tensor((rows[:, :10] - CENTRES) / SPREADS).float()
    ill, held = torch.tensor(rows[:, 13] > 0).float(), round(0.34 * len(rows))

    @torch.no_grad()
    def evaluate(model: torch.nn.Linear) -> dict:
        auroc, logits = BinaryAUROC(thresholds=200), model(inputs[:held].to(model.weight.device))
        auroc.update(logits[:, 0].sigmoid().cpu(), ill[:held].long())
        return {"auroc": auroc}  # Its counts are pooled, so this is the federation's own AUROC.

    data, holdout = (TensorDataset(inputs[s], ill[s]) for s in (slice(held, None), slice(held)))
    return Task(torch.nn.Linear(10, 1), data, holdout, evaluate=evaluate)
