"""Image data sets held in memory, and their division among clients."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from fedwarden.client.image_folder import ImageFolder
from fedwarden.client.training.image_files import label_folders
from fedwarden.common.errors import SetupError

DataName = Literal["bundled", "mnist", "fashion-mnist", "cifar10", "cifar100", "folder"]
MIN_SHARE = 10  # Images that every client gets, however skewed the rest.


@dataclass(frozen=True)
class ImageSet(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Labelled images: bytes in memory, floats in [-1, 1] to a model."""

    pixels: torch.Tensor
    labels: torch.Tensor
    flip: bool = False  # Whether a DataLoader gets half of them mirrored.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.pixels[index] / 127.5 - 1, self.labels[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        inputs, labels = self[torch.tensor(indices)]
        if self.flip:
            inputs = torch.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs.flip(3), inputs)
        return list(zip(inputs, labels, strict=True))

    def subset(self, index: slice | torch.Tensor) -> "ImageSet":
        return ImageSet(self.pixels[index], self.labels[index])


def load(name: DataName, root: Path = Path("data"), size: int = 32) -> tuple[ImageSet, ImageSet]:
    """Load the training and test images.

    Args:
        name: "bundled" is the slice of Fashion-MNIST in this package. "folder" reads
            `root/train/LABEL/*` and `root/test/LABEL/*`. The rest come through torchvision,
            which downloads them into `root` unless they are there.
        size: The side to which a folder's images are resized.
    """
    if name == "bundled":
        with (resources.files(__package__) / "data/fashion-mnist.npz").open("rb") as file:
            arrays = {key: torch.from_numpy(array) for key, array in np.load(file).items()}
        return (
            ImageSet(arrays["train_images"], arrays["train_labels"].long()),
            ImageSet(arrays["test_images"], arrays["test_labels"].long()),
        )
    try:
        if name == "folder":
            return _folders(root, size)
        return _torchvision(name, root, train=True), _torchvision(name, root, train=False)
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot load {name} data from {root}: {error}") from None


def _torchvision(name: str, root: Path, *, train: bool) -> ImageSet:
    from torchvision import datasets  # Slow to import, and the demo does without it.

    kinds = {
        "mnist": datasets.MNIST,
        "fashion-mnist": datasets.FashionMNIST,
        "cifar10": datasets.CIFAR10,
        "cifar100": datasets.CIFAR100,
    }
    data = kinds[name](root, train=train, download=True)
    pixels = torch.as_tensor(data.data)
    pixels = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
    return ImageSet(pixels, torch.as_tensor(data.targets))


def _folders(root: Path, size: int) -> tuple[ImageSet, ImageSet]:
    labels = [folder.name for folder in label_folders(root / "train")]

    def read(part: str) -> ImageSet:
        folder = ImageFolder(root / part, labels, size)
        pixels = torch.stack([folder.pixels(index) for index in range(len(folder))])
        return ImageSet(pixels.contiguous(), torch.tensor(folder.labels))

    return read("train"), read("test")


def split(
    data: ImageSet, clients: int, seed: int, dirichlet: float | None = None
) -> list[ImageSet]:
    """Share `data` evenly at random, or each label by a Dirichlet draw of that concentration."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(data))
    if dirichlet is None:
        return [data.subset(torch.from_numpy(part)) for part in np.array_split(order, clients)]
    labels, owners = data.labels.numpy()[order], np.empty(len(data), int)
    for label in np.unique(labels):
        shares = rng.dirichlet([dirichlet] * clients)
        owners[labels == label] = rng.choice(clients, int((labels == label).sum()), p=shares)
    owners[: MIN_SHARE * clients] = np.arange(len(owners[: MIN_SHARE * clients])) % clients
    return [data.subset(torch.from_numpy(order[owners == client])) for client in range(clients)]
