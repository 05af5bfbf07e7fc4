"""Image folders as people keep them, and the task that needs no code."""

import difflib
import logging
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import Dataset, Subset

from fedwarden.client.training.task import Task
from fedwarden.common.config.settings import Images, fold
from fedwarden.common.errors import SetupError

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
MAX_CACHE_BYTES = 2 << 30
HOLDOUT_ONE_IN = 10


def label_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise SetupError(f"there is no image folder {root}")
    return sorted(path for path in root.iterdir() if path.is_dir() and not _stray(path.name))


def _stray(name: str) -> bool:
    return name.startswith((".", "@")) or name == "__MACOSX"


def _images(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    return sorted(
        p for p in found if not p.is_dir() and not any(map(_stray, p.relative_to(folder).parts))
    )


def read_image(path: Path, size: int) -> torch.Tensor:
    """The image as bytes of shape (3, size, size), upright, with transparency over black."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # Converting would clip a 16-bit scan to white.
                levels = np.asarray(image, float)
                levels = 255 * (levels - levels.min()) / (np.ptp(levels) or 1)
                image = Image.fromarray(levels.round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, "black"), image.convert("RGBA")
                )
            pixels = np.array(image.convert("RGB").resize((size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SetupError(f"cannot read the image {path}: {error}. Replace or remove it.") from None
    return torch.from_numpy(pixels).permute(2, 0, 1)


class ImageFolder(Dataset[tuple[torch.Tensor, int]]):
    """The images under `root/LABEL/`, as colour squares with values in [-1, 1].

    Every image is read once at the start, so that a bad one is named before the run begins.

    Args:
        labels: All of the federation's labels, in its order. A site may lack some.
    """

    def __init__(self, root: Path | str, labels: Sequence[str], size: int = 64) -> None:
        self.root, self._size = Path(root), size
        numbers = {fold(label): number for number, label in enumerate(labels)}
        self.paths: list[Path] = []
        self.labels: list[int] = []
        for folder in label_folders(self.root):
            if (found := _images(folder)) and fold(folder.name) not in numbers:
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
        fits = 3 * size * size * len(self.paths) <= MAX_CACHE_BYTES
        with ThreadPoolExecutor() as threads:
            read = threads.map(lambda path: read_image(path, size), self.paths)
            self._cache = [pixels for pixels in read if fits]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels(index) / 127.5 - 1, self.labels[index]

    def pixels(self, index: int) -> torch.Tensor:
        return self._cache[index] if self._cache else read_image(self.paths[index], self._size)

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
    model, folder = build_model(settings), ImageFolder(root, settings.labels, settings.size)
    counts = np.bincount(folder.labels, minlength=len(settings.labels))
    listed = (f"{count} {label}" for count, label in zip(counts, settings.labels, strict=True))
    logging.getLogger("fedwarden").info("images in %s: %s", root, ", ".join(listed))
    return Task(model, *folder.split(), input_range=(-1, 1))
