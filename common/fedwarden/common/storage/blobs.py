"""The blob store: a party's checkpoints, secrets and the working data of the present step."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path

from fedwarden.common.ledger import rules
from fedwarden.common.storage.files import write_private


class BlobStore(MutableMapping[str, bytes]):
    """Named blobs, as one private file each in `state/vault/`."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "vault"

    def __getitem__(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            raise KeyError(name) from None

    def __contains__(self, name: object) -> bool:
        return (self._folder / str(name)).exists()

    def __setitem__(self, name: str, content: bytes) -> None:
        self.write(name, content, durable=True)

    def write(self, name: str, content: bytes, durable: bool) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        write_private(self._folder / name, content, durable=durable)

    def __delitem__(self, name: str) -> None:
        (self._folder / name).unlink()

    def __iter__(self) -> Iterator[str]:
        return iter([path.name for path in self._folder.glob("*")])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def step_item(height: int, *parts: object) -> str:
    """The name of a blob that lasts only for the step at this height of the ledger.

    It names the rules too, since what was stored for a step under other rules is of no use.
    """
    return "-".join(map(str, ("step", f"v{rules.CURRENT.version}", height, *parts)))
