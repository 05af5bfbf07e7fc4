"""Writing private files so that a crash leaves either the old content or the new."""

import os
import tempfile
from pathlib import Path

from fedwarden.common.errors import StorageError

PARTIAL = ".partial-"


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` durably with a file that only its owner can read."""
    temporary = None
    try:
        descriptor, temporary = tempfile.mkstemp(prefix=PARTIAL, dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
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
