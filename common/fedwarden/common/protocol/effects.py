"""What a protocol state machine asks its driver to do.

Machines are generators of effects. The driver must finish each effect before it takes the next,
which is how a signature reaches the disk before it reaches the network.
"""

import logging
from collections.abc import Generator, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Protocol

from fedwarden.proto.v1 import federation_pb2 as wire


@dataclass(frozen=True)
class Append:
    """Store the next certificate durably."""

    height: int
    certificate: bytes


@dataclass(frozen=True)
class Write:
    """Put a blob in the blob store, which the machine reads.

    Attributes:
        durable: False for a blob that is never read after a restart.
    """

    name: str
    content: bytes
    durable: bool = True


@dataclass(frozen=True)
class Delete:
    """Remove a blob."""

    name: str


@dataclass(frozen=True)
class Log:
    text: str
    level: int = logging.INFO


@dataclass(frozen=True)
class SendUp:
    """Send a message to the coordinator."""

    message: wire.Up


@dataclass(frozen=True)
class SendDown:
    """Send a message to members. A large one is the name of a blob, which is read as it leaves."""

    members: tuple[str, ...]
    message: wire.Down | str


@dataclass(frozen=True)
class HangUp:
    """End a member's session."""

    member: str


Effect = Append | Write | Delete | Log | SendUp | SendDown | HangUp
Effects = Generator[Effect]


class Store(Protocol):
    """Where a machine's writes go."""

    @property
    def blobs(self) -> MutableMapping[str, bytes]: ...

    def append(self, height: int, certificate: bytes) -> None: ...

    def write(self, name: str, content: bytes, durable: bool) -> None: ...


def apply_effects(effects: Effects, store: Store) -> Iterator[SendUp | SendDown | HangUp]:
    """Carry out the writes and logs among `effects`, in order, and pass on the messages."""
    for effect in effects:
        match effect:
            case Append(height, certificate):
                store.append(height, certificate)
            case Write(name, content, durable):
                store.write(name, content, durable)
            case Delete(name):
                del store.blobs[name]
            case Log(text, level):
                logging.getLogger("fedwarden").log(level, "%s", text)
            case _:
                yield effect
