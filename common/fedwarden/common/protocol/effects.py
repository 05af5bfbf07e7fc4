"""What a protocol state machine asks its driver to do.

Machines are generators of effects. The driver must finish each effect before it takes the next,
which is how a signature reaches the disk before it reaches the network.
"""

import logging
from collections.abc import Generator
from dataclasses import dataclass

from fedwarden.proto.v1 import federation_pb2 as wire


@dataclass(frozen=True)
class Append:
    """Store the next certificate durably."""

    height: int
    certificate: bytes


@dataclass(frozen=True)
class Write:
    """Store an item in the blob store that the machine reads.

    Attributes:
        durable: False for an item that is never read after a restart.
    """

    name: str
    content: bytes
    durable: bool = True


@dataclass(frozen=True)
class Delete:
    """Remove an item from the blob store."""

    name: str


@dataclass(frozen=True)
class Log:
    text: str
    level: int = logging.INFO


@dataclass(frozen=True)
class SendUp:
    message: wire.Up


@dataclass(frozen=True)
class SendDown:
    """Send a message. A large one is named instead, and read from the blob store as it leaves."""

    members: tuple[str, ...]
    message: wire.Down | str


@dataclass(frozen=True)
class HangUp:
    """End a member's session."""

    member: str


Effect = Append | Write | Delete | Log | SendUp | SendDown | HangUp
Effects = Generator[Effect, None, None]
