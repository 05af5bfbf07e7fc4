"""Reference classifiers, each with a width setting so that experiments fit a small machine."""

from typing import Literal

import torch
from torch import nn

ModelName = Literal["paper", "resnet9", "small"]


def build(name: ModelName, shape: tuple[int, ...], labels: int, width: float) -> nn.Module:
    """Build a reference model for images of `shape` (channels, height, width)."""
    return {"paper": paper_network, "resnet9": resnet9, "small": small}[name](shape, labels, width)


def small(shape: tuple[int, ...], labels: int, width: float) -> nn.Module:
    """Two strided convolutions and two linear layers, for sweeps of many whole runs."""
    channels, rows, columns = shape
    first, second, hidden = (round(full * width) for full in (16, 32, 64))
    return nn.Sequential(
        nn.Conv2d(channels, first, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(first, second, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second * (rows // 4) * (columns // 4), hidden),
        nn.ReLU(),
        nn.Linear(hidden, labels),
    )


def paper_network(shape: tuple[int, ...], labels: int, width: float) -> nn.Module:
    """The MPS paper's seven convolutions and three linear layers (its table 2).

    At width 1 the hidden layers have 2,048 units for grey images and 4,096 for colour ones, as
    in its MNIST and CIFAR-10 experiments.
    """
    channels, rows, columns = shape
    hidden = round((2048 if channels == 1 else 4096) * width)
    layers: list[nn.Module] = []
    for full, convolutions in ((64, 2), (128, 2), (256, 3)):
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, round(full * width), 3, padding=1), nn.ReLU()]
            channels = round(full * width)
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(channels * (rows // 8) * (columns // 8), hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, labels),
    )
    # Ten layers without normalisation barely train from PyTorch's default start.
    for layer in model[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return model


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_block(channels, channels), _block(channels, channels))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = inputs + self.body(inputs)
        return outputs


def _block(inputs: int, outputs: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def resnet9(shape: tuple[int, ...], labels: int, width: float) -> nn.Module:
    """Eight convolutions with BatchNorm, two residual blocks and a linear head."""
    first, second, third, fourth = (round(full * width) for full in (64, 128, 256, 512))
    return nn.Sequential(
        _block(shape[0], first),
        _block(first, second),
        nn.MaxPool2d(2),
        _Residual(second),
        _block(second, third),
        nn.MaxPool2d(2),
        _block(third, fourth),
        nn.MaxPool2d(2),
        _Residual(fourth),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(fourth, labels),
    )
