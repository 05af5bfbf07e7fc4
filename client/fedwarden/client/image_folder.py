"""Image folders as people keep them, and the task that needs no code."""

import difflib
import logging
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from fedwarden.client.training.image_files import (
    BYTES_PER_PIXEL,
    find_images,
    label_folders,
    read_image,
)
from fedwarden.client.training.task import Task
from fedwarden.common.config.settings import Images, fold
from fedwarden.common.errors import SetupError

MAX_CACHE_BYTES = 2 << 30  # Images that fit in this much memory are read only once.
HOLDOUT_ONE_IN = 10


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """The images under `root/LABEL/`, as colour squares with values in [-1, 1].

    Every image is read once at the start, so that a bad one is named before the run begins.

    Args:
        labels: All of the federation's labels, in its order. A site may lack some.
        window: The levels of a 16-bit or floating-point image that count as black and white. By
            default they are the lowest and the highest that its format can hold, or 0 and 1.
    """

    def __init__(
        self, root: Path | str, labels: Sequence[str], size: int = 64, window: Sequence[float] = ()
    ) -> None:
        self.root, self._read = Path(root), partial(read_image, size=size, window=window)
        if window and not (len(window) == 2 and window[0] < window[1]):
            raise SetupError("window must be a low and a high level, as in (0, 4095)")
        numbers = {fold(label): number for number, label in enumerate(labels)}
        self.paths: list[Path] = []
        self.labels: list[int] = []
        for folder in label_folders(self.root):
            if (found := find_images(folder)) and fold(folder.name) not in numbers:
                raise SetupError(
                    f"{folder} holds images, but the agreed labels are {', '.join(labels)}. "
                    "Rename the folder, or move it away."
                )
            self.paths += found
            self.labels += [numbers[fold(folder.name)] for _ in found]
        if not self.paths:
            raise SetupError(
                f"found no images; put them in folders such as {self.root / labels[0]}"
            )
        self._check_one_label_each()
        fits = BYTES_PER_PIXEL * size * size * len(self.paths) <= MAX_CACHE_BYTES
        with ThreadPoolExecutor() as threads:
            self._cache = [pixels for pixels in threads.map(self._read, self.paths) if fits]

    def _check_one_label_each(self) -> None:
        folders = {path.parent: label for path, label in zip(self.paths, self.labels, strict=True)}
        first: dict[Path, Path] = {}
        for folder, label in folders.items():
            if folders[other := first.setdefault(folder.resolve(), folder)] != label:
                raise SetupError(
                    f"{other} and {folder} are one folder, under two labels. Remove the link."
                )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels(index) / 127.5 - 1, self.labels[index]

    def pixels(self, index: int) -> torch.Tensor:
        """An image's levels, from 0 to 255."""
        return self._cache[index] if self._cache else self._read(self.paths[index])

    def split(
        self,
    ) -> tuple[Dataset[tuple[torch.Tensor, int]], Dataset[tuple[torch.Tensor, int]] | None]:
        """Training images, and about a tenth held out. Adding files moves none between the two."""
        names = (bytes(path.relative_to(self.root)) for path in self.paths)
        held = np.array([zlib.crc32(name) % HOLDOUT_ONE_IN == 0 for name in names])
        if held.all() or not held.any():
            return self, None
        return Subset(self, np.flatnonzero(~held).tolist()), Subset(
            self, np.flatnonzero(held).tolist()
        )


def check_model(name: str) -> None:
    from torchvision import models  # Slow to import.

    if name not in (known := models.list_models(models)):
        close = ", ".join(difflib.get_close_matches(name, known) or ["resnet18"])
        raise SetupError(f"torchvision has no classifier {name!r}; try {close}")


def build_model(settings: Images) -> nn.Module:
    from torchvision import models

    check_model(settings.model)
    # Their auxiliary heads would make them return a tuple in training.
    plain = {"aux_logits": False, "init_weights": True}
    extra = plain if settings.model in ("googlenet", "inception_v3") else {}
    model: nn.Module = models.get_model(settings.model, num_classes=len(settings.labels), **extra)
    return model


def make_task(settings: Images, root: Path, _client_name: str) -> Task:
    """The charter's torchvision model on this site's folder."""
    if not settings.model:
        raise SetupError(
            "--images needs a charter that names a model: use --task, or have the admin run "
            "`fedwarden init` with --model and --labels"
        )
    model = build_model(settings)
    folder = ImageFolder(root, settings.labels, settings.size, settings.window)
    counts = np.bincount(folder.labels, minlength=len(settings.labels))
    listed = (f"{count} {label}" for count, label in zip(counts, settings.labels, strict=True))
    logging.getLogger("fedwarden").info("images in %s: %s", root, ", ".join(listed))
    return Task(model, *folder.split(), input_range=(-1, 1))
