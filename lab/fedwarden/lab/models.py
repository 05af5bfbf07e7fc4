"""Reference models, each with a width setting so that experiments fit a small machine."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from fedwarden.lab.datasets import SENTENCE, VOCABULARY

ModelName = Literal["paper", "resnet9", "small", "vit", "mlp", "mlp-bn", "words", "unet"]


def build(name: ModelName, shape: tuple[int, ...], labels: int, width: float) -> nn.Module:
    """Build a reference model for inputs of `shape`. With one label, it has one logit."""
    builders: dict[ModelName, Callable[[tuple[int, ...], int, float], nn.Module]] = {
        "paper": paper_network,
        "resnet9": resnet9,
        "small": small,
        "vit": VisionTransformer,
        "mlp": mlp,
        "mlp-bn": partial(mlp, norm=nn.BatchNorm1d),
        "words": Words,
        "unet": UNet,
    }
    return builders[name](shape, labels, width)


def loss_of(model: nn.Module, weights: torch.Tensor | None = None) -> Callable[[Any], torch.Tensor]:
    """A reference model's cross-entropy on a batch, with any `weights` for the labels."""

    def loss(batch: Any) -> torch.Tensor:
        logits = model(batch[0])
        logits = torch.cat([0 * logits, logits], 1) if logits.shape[1] == 1 else logits
        return nn.functional.cross_entropy(
            logits, batch[1], None if weights is None else weights.to(logits)
        )

    return loss


def mlp(
    shape: tuple[int, ...], labels: int, width: float, norm: type[nn.Module] = nn.Identity
) -> nn.Module:
    """Two hidden layers, for tables."""
    hidden = round(64 * width)
    layers = [(nn.Linear(size, hidden), norm(hidden), nn.ReLU()) for size in (shape[0], hidden)]
    return nn.Sequential(*layers[0], *layers[1], nn.Linear(hidden, labels))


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


def _encoder(size: int, depth: int) -> nn.TransformerEncoder:
    layer = nn.TransformerEncoderLayer(size, 2, 2 * size, 0.1, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, depth, nn.LayerNorm(size), enable_nested_tensor=False)


class VisionTransformer(nn.Module):
    """Two blocks of attention over a four by four grid of patches."""

    def __init__(self, shape: tuple[int, ...], labels: int, width: float) -> None:
        super().__init__()
        size, side = 2 * round(32 * width), shape[1] // 4
        self.patches = nn.Conv2d(shape[0], size, side, side)
        self.places = nn.Parameter(0.1 * torch.randn(16, size))
        self.encoder, self.head = _encoder(size, 2), nn.Linear(size, labels)

    def forward(self, images: torch.Tensor) -> Any:
        return self.head(self.encoder(self.patches(images).flatten(2).mT + self.places).mean(1))


class Words(nn.Module):
    """One block of attention over a sentence's tokens."""

    def __init__(self, shape: tuple[int, ...], labels: int, width: float) -> None:
        super().__init__()
        size = 2 * round(16 * width)
        self.embedding = nn.Embedding(VOCABULARY, size, padding_idx=0)
        self.embedding.weight.data *= 0.1
        self.places = nn.Parameter(torch.zeros(SENTENCE, size))
        self.encoder, self.head = _encoder(size, 1), nn.Linear(size, labels)

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.encoder(self.embedding(tokens) + self.places).mean(1))


class UNet(nn.Module):
    """A label for each pixel, from three resolutions."""

    def __init__(self, shape: tuple[int, ...], labels: int, width: float) -> None:
        super().__init__()
        size = round(8 * width)
        self.first = _block(shape[0], size)
        self.deep = nn.Sequential(
            nn.MaxPool2d(2),
            _block(size, 2 * size),
            nn.MaxPool2d(2),
            *(_block(2 * size, 2 * size) for _ in range(3)),
            nn.Upsample(scale_factor=4),
        )
        self.last = nn.Sequential(_block(3 * size, size), nn.Conv2d(size, labels, 1))

    def forward(self, images: torch.Tensor) -> Any:
        fine = self.first(images)
        return self.last(torch.cat([fine, self.deep(fine)], 1))
