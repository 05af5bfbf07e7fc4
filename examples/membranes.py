"""A MONAI U-Net on dict batches, and Dice. It needs `pip install monai torchmetrics`.

Set DATA to data/membrane/train of https://github.com/zhixuhao/unet, which has the ISBI 2012
micrographs (Cardona, Arganda-Carreras et al.) as image/N.png and label/N.png.
DATA=membrane fedwarden simulate --task examples/membranes.py --clients a,b,c"""

import os

import torch
from torch.utils.data import DataLoader
from torchmetrics.classification import BinaryF1Score
from torchvision.io import decode_image

from fedwarden.client import Task

vars(torch.jit).setdefault("interface", lambda cls: cls)  # MONAI 1.6 needs it; torch 2.16 lacks it.
from monai.networks.nets import UNet  # noqa: E402


def tiles(part: str, number: int) -> torch.Tensor:
    image = decode_image(f"{os.environ['DATA']}/{part}/{number}.png", "GRAY")[0] / 255
    return image.unfold(0, 64, 64).unfold(1, 64, 64).reshape(-1, 1, 64, 64)


def make_task(client_name: str) -> Task:
    numbers = range(first := 10 * "abc".index(client_name), first + 10)
    pairs = [zip(tiles("image", n), tiles("label", n), strict=True) for n in numbers]
    items = [{"image": 4 * x - 2, "label": y < 0.5} for pair in pairs for x, y in pair]
    data, holdout = items[len(items) // 5 :], items[: len(items) // 5]

    @torch.no_grad()
    def evaluate(model: UNet) -> dict:
        dice, device = BinaryF1Score(), next(model.parameters()).device  # F1 on pixels is Dice.
        for batch in DataLoader(holdout, 64):
            dice.update(model(batch["image"].to(device)).cpu() > 0, batch["label"])
        return {"dice": dice}

    return Task(UNet(2, 1, 1, (8, 16, 32), (2, 2)), data, holdout, evaluate=evaluate)
