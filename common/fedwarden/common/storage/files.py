"""Writing private files so that a crash leaves either the old content or the new."""

import os
import tempfile
from pathlib import Path

from fedwarden.common.errors import SetupError, StorageError

PARTIAL = ".partial-"


def write_private(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` with a file that only its owner can read.

    Args:
        durable: Wait until it would survive a power cut.
    """
    temporary = None
    try:
        descriptor, temporary = tempfile.mkstemp(prefix=PARTIAL, dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(descriptor)
        Path(temporary).replace(path)
        if durable:
            folder = os.open(path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
    except OSError as error:
        if temporary:
            Path(temporary).unlink(missing_ok=True)
        raise StorageError(
            f"cannot write {path}: {error.strerror}. Check the folder, its permissions and the "
            "free space, then run the same command; what was stored before is intact."
        ) from None


def require_empty(folder: Path) -> None:
    """Empty folders may be in it already: containers mount a volume for each kit."""
    if any(path.is_file() for path in [folder, *folder.rglob("*")]):
        raise SetupError(f"{folder} holds data, and keys are never overwritten; use a new folder")
