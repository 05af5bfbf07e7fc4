"""Finding image files in folders as people keep them, and reading each the same way."""

import logging
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

from fedwarden.common.errors import SetupError

log = logging.getLogger("fedwarden")
FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
BYTES_PER_PIXEL = 4  # At most, in what `read_image` returns: three bytes, or one shared float.
_SYSTEM_NAMES = {
    "lost+found",
    "__MACOSX",
    "@eaDir",
    "@Recycle",
    "@Recently-Snapshot",
    "Thumbs.db",
    "desktop.ini",
}
_TIFF_SIGNED = (2,)


def label_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise SetupError(f"there is no image folder {root}")
    return [path for path in _entries(root) if path.is_dir()]


def find_images(folder: Path) -> list[Path]:
    """The images under a label's folder, through links too. The log names anything else there."""
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
    files, seen, pending = [], set[Path](), deque([folder])
    while pending:
        current = pending.popleft()
        real = current.resolve()
        # A link to a folder that holds the link itself would bring in the other labels' images.
        holders = current.parent.resolve(), folder.parent.resolve(), folder.resolve()
        if real in seen or (current != folder and any(h.is_relative_to(real) for h in holders)):
            log.warning("skipped the link %s, which leads back to %s", current, real)
            continue
        seen.add(real)
        for path in _entries(current):
            if not path.is_dir():
                files.append(path)
            elif path.is_symlink():  # Last, so that a folder keeps its own name if it has two.
                pending.append(path)
            else:
                pending.appendleft(path)
    if others := sorted(path for path in files if path.suffix.lower() not in suffixes):
        log.warning("skipped %d files that are not images, such as %s", len(others), others[0])
    return sorted(path for path in files if path.suffix.lower() in suffixes)


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less hidden and system files, and links that lead nowhere."""
    try:
        paths = [
            p for p in sorted(folder.iterdir()) if p.name[0] != "." and p.name not in _SYSTEM_NAMES
        ]
        for path in (path for path in paths if not path.exists()):
            log.warning("skipped the link %s, since %s is not there", path, path.readlink())
        return [path for path in paths if path.exists()]
    except OSError as error:
        raise SetupError(
            f"cannot read {error.filename}: {error.strerror}. Make it readable, or move it away."
        ) from None


def read_image(path: Path, size: int, window: Sequence[float] = ()) -> torch.Tensor:
    """Levels from 0 to 255, of shape (3, size, size): upright, with transparency over black."""
    try:
        with Image.open(path) as opened:
            if opened.format == "PPM" and opened.tile[0][0] != "raw":
                window = ()  # The file names its own white, and Pillow has scaled it to that.
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # Converting would clip a 16-bit scan to white.
                levels = _deep_levels(
                    path, image, window or _format_range(opened), clip=bool(window)
                )
                resized = np.array(Image.fromarray(levels).resize((size, size))).clip(0, 255)
                return torch.from_numpy(resized).expand(3, -1, -1)
            if image.has_transparency_data:
                black = Image.new("RGBA", image.size, "black")
                image = Image.alpha_composite(black, image.convert("RGBA"))
            pixels = np.array(image.convert("RGB").resize((size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SetupError(f"cannot read the image {path}: {error}. Replace or remove it.") from None
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _format_range(image: Image.Image) -> tuple[float, float]:
    """Black and white follow from the format alone, so that a dark scan stays darker."""
    if image.mode == "F":
        return 0, 1
    tags = getattr(image, "tag_v2", {})  # Only TIFF has other depths and signs.
    (bits,) = tags.get(BITSPERSAMPLE, (16,))
    if bits == 16 and tags.get(SAMPLEFORMAT) == _TIFF_SIGNED:
        return -(2**15), 2**15 - 1
    return 0, 2 ** min(bits, 16) - 1


def _deep_levels(
    path: Path, image: Image.Image, window: Sequence[float], *, clip: bool
) -> np.ndarray:
    """Levels as floats, since 256 whole ones would lose a dim scan's detail."""
    (black, white), values = window, np.asarray(image, float)
    if np.isnan(values).any():
        raise ValueError("it holds NaN")
    if not clip and not black <= values.min() <= values.max() <= white:
        raise SetupError(
            f"{path} has levels from {values.min():g} to {values.max():g}, outside {black:g} to "
            f"{white:g}. Say which are black and white with images.window in the charter, or "
            "with ImageFolder's `window`."
        )
    return np.asarray(255 * (values.clip(black, white) - black) / (white - black), np.float32)
