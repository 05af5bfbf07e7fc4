"""Images, tables, sentences and masks held in memory, and their division among clients."""

import re
from collections import Counter
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import Dataset

from fedwarden.client.image_folder import ImageFolder
from fedwarden.client.training.image_files import label_folders
from fedwarden.common.errors import SetupError

DataName = Literal[
    "bundled",
    "mnist",
    "fashion-mnist",
    "cifar10",
    "cifar100",
    "folder",
    "tumours",
    "rare",
    "heart",
    "sst2",
    "membranes",
]
MIN_SHARE = 10  # Examples that every client gets, however skewed the rest.
VOCABULARY, SENTENCE = 4000, 32  # Tokens. 0 pads, 1 is any rare word, and the last is in no text.
HOSPITALS = "cleveland", "hungarian", "switzerland", "va"


@dataclass(frozen=True)
class Examples(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Labelled inputs. Images are bytes in memory, and floats in [-1, 1] to a model."""

    values: torch.Tensor
    labels: torch.Tensor
    flip: bool = False  # Whether a DataLoader gets half of them mirrored.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = self.values[index]
        return values / 127.5 - 1 if values.dtype == torch.uint8 else values, self.labels[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        inputs, labels = self[torch.tensor(indices)]
        if self.flip:
            inputs = torch.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs.flip(3), inputs)
        return list(zip(inputs, labels, strict=True))

    def __add__(self, other: Any) -> Any:
        values, labels = (self.values, other.values), (self.labels, other.labels)
        return Examples(torch.cat(values), torch.cat(labels))

    def subset(self, index: slice | torch.Tensor) -> Examples:
        return Examples(self.values[index], self.labels[index])


def load(name: DataName, root: Path = Path("data"), size: int = 32) -> tuple[Examples, Examples]:
    """Load the training and test examples. docs/lab.md says what `root` must hold for each.

    Args:
        size: The side to which a folder's images are resized, and of a tile of the membranes.
    """
    try:
        match name:
            case "bundled":
                return _bundled()
            case "folder":
                return _folders(root, size)
            case "tumours" | "rare" | "heart":
                return _table(name, root)
            case "sst2":
                return _sentences(root / name)
            case "membranes":
                return _membranes(root / "membrane", size)
        return _torchvision(name, root, train=True), _torchvision(name, root, train=False)
    except (OSError, RuntimeError) as error:
        raise SetupError(f"cannot load {name} data from {root}: {error}") from None


def _bundled() -> tuple[Examples, Examples]:
    with (resources.files(__package__) / "data/fashion-mnist.npz").open("rb") as file:
        arrays = {key: torch.from_numpy(array) for key, array in np.load(file).items()}
    return (
        Examples(arrays["train_images"], arrays["train_labels"].long()),
        Examples(arrays["test_images"], arrays["test_labels"].long()),
    )


def _torchvision(name: str, root: Path, *, train: bool) -> Examples:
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
    return Examples(pixels, torch.as_tensor(data.targets))


def _folders(root: Path, size: int) -> tuple[Examples, Examples]:
    labels = [folder.name for folder in label_folders(root / "train")]

    def read(part: str) -> Examples:
        folder = ImageFolder(root / part, labels, size)
        pixels = torch.stack([folder.pixels(index) for index in range(len(folder))])
        return Examples(pixels.contiguous(), torch.tensor(folder.labels))

    return read("train"), read("test")


def _table(name: str, root: Path) -> tuple[Examples, Examples]:
    """Standardised rows, of which a quarter are for testing."""
    from sklearn import datasets

    if name == "tumours":
        rows, labels = datasets.load_breast_cancer(return_X_y=True)
    elif name == "rare":
        rows, labels = datasets.make_classification(
            16_000, 30, n_informative=8, weights=[0.99], flip_y=0, class_sep=1.5, random_state=0
        )
    else:
        files = (root / "heart-disease" / f"processed.{site}.data" for site in HOSPITALS)
        table = np.vstack(list(map(_hospital, files)))
        rows, labels = table[:, :10], table[:, -1] > 0
    rows = torch.tensor((rows - rows.mean(0)) / rows.std(0), dtype=torch.float32)
    data = Examples(rows, torch.tensor(labels).long())
    held = torch.arange(len(data)) % 4 == 0
    return data.subset(~held), data.subset(held)


def _hospital(file: Path) -> NDArray[np.float64]:
    rows: NDArray[np.float64] = np.genfromtxt(file, delimiter=",")
    rows = rows[np.isfinite(rows[:, :10]).all(1)]
    if rows[:, 2].min() == 0:  # A common copy of Cleveland's file recodes three columns.
        pain, ecg, well = rows[:, [2, 6, 13]].astype(int).T
        rows[:, [2, 6, 13]] = np.c_[np.take([4, 2, 3, 1], pain), (ecg + 2) % 3, 1 - well]
    return rows


def _sentences(root: Path) -> tuple[Examples, Examples]:
    def read(part: str) -> list[tuple[list[str], int]]:
        lines = (root / f"{part}.tsv").read_text("utf-8-sig").splitlines()
        rows = (line.rsplit("\t", 1) for line in lines if line.endswith(("\t0", "\t1")))
        return [(re.findall(r"[\w']+", text.lower()), int(label)) for text, label in rows]

    def encoded(rows: list[tuple[list[str], int]]) -> Examples:
        tokens = [
            ([number.get(w, 1) for w in words] + [0] * SENTENCE)[:SENTENCE] for words, _ in rows
        ]
        return Examples(torch.tensor(tokens), torch.tensor([label for _, label in rows]))

    train = read("train")
    common = Counter(word for words, _ in train for word in words).most_common(VOCABULARY - 3)
    number = {word: index for index, (word, _) in enumerate(common, 2)}
    return encoded(train), encoded(read("test"))


def _membranes(root: Path, size: int) -> tuple[Examples, Examples]:
    def tiles(part: str, numbers: range) -> torch.Tensor:
        images = (Image.open(root / part / f"{number}.png").convert("L") for number in numbers)
        pixels = torch.from_numpy(np.stack(list(map(np.asarray, images))))
        return pixels.unfold(1, size, size).unfold(2, size, size).reshape(-1, 1, size, size)

    def read(numbers: range) -> Examples:
        return Examples(tiles("image", numbers), (tiles("label", numbers)[:, 0] < 128).long())

    return read(range(24)), read(range(24, 30))


def split(
    data: Examples, clients: int, seed: int, dirichlet: float | None = None
) -> list[Examples]:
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


def with_odd_site(shares: list[Examples], kind: str, label: int) -> list[Examples]:
    """Leave the last site with only this label, with ten examples, or as its only holder."""
    *others, last = shares
    if kind == "one_label":
        last = last.subset(last.labels == label)
    elif kind == "tiny":
        last = last.subset(slice(MIN_SHARE))
    elif kind == "new_label":
        last = sum((share.subset(share.labels == label) for share in others), last)
        others = [share.subset(share.labels != label) for share in others]
    return [*others, last]
