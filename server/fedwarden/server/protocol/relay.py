"""Catch-up: finds a member who holds what another lacks, and passes the sealed parcels on."""

import hashlib
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from fedwarden.common.errors import PeerError
from fedwarden.common.limits import PARCEL_BYTES
from fedwarden.common.protocol.effects import Effects, Log, SendDown, Write
from fedwarden.proto.v1 import federation_pb2 as wire

MAX_ITEM_LENGTH = 100  # An item's name is a short prefix and 64 hexadecimal digits.
SEAL_BYTES = 48  # What HPKE adds: a 32-byte public key and a 16-byte tag.


def _parcels(member: str) -> str:
    return f"parcel-{hashlib.sha256(member.encode()).hexdigest()[:16]}-"


@dataclass
class _Request:
    item: str
    tried: set[str] = field(default_factory=set)
    helper: str | None = None
    next_index: int = 0
    retry_at: float = 0
    reported: bool = False


class Relay:
    """At most one request a member, put to one helper at a time.

    Args:
        patience: Seconds without a parcel after which the next helper is asked.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._requests: dict[str, _Request] = {}

    @property
    def wanting(self) -> Collection[str]:
        return self._requests.keys()

    @property
    def timers(self) -> Iterable[float]:
        return [request.retry_at for request in self._requests.values()]

    def want(self, member: str, item: str) -> None:
        """Take a request. Repeating one says that the last delivery was bad."""
        if len(item) > MAX_ITEM_LENGTH:
            raise PeerError("a request names no known item")
        earlier = self._requests.pop(member, None)
        if item:
            tried = earlier.tried if earlier and earlier.item == item else set()
            self._requests[member] = _Request(item, tried)

    def forget(self, member: str) -> None:
        """Handle a member's going away or coming back, as requester and as helper."""
        self._requests.pop(member, None)
        for request in self._requests.values():
            request.tried.discard(member)
            if request.helper in (member, None):
                request.helper, request.retry_at = None, 0

    def holds(self, name: str) -> bool:
        """Whether `name` is a parcel in the blob store that its member may not have read yet."""
        return any(name.startswith(_parcels(member)) for member in self._requests)

    def deliver(self, helper: str, parcel: wire.Parcel, limit: int, now: float) -> Effects:
        """Pass on one of at most `limit` parcels. It waits on disk, however slow its reader."""
        request = self._requests.get(parcel.member)
        # Taking parcels only in order, from the one helper, keeps anyone from flooding a member.
        if not request or (helper, parcel.item) != (request.helper, request.item):
            return
        if not 0 < parcel.count <= limit or len(parcel.sealed) > PARCEL_BYTES + SEAL_BYTES:
            request.retry_at = 0
        elif parcel.index == request.next_index < parcel.count:
            request.next_index, request.retry_at = parcel.index + 1, now + self._patience
            name = f"{_parcels(parcel.member)}{parcel.index}"
            yield Write(name, wire.Down(parcel=parcel).SerializeToString(), durable=False)
            yield SendDown((parcel.member,), name)

    def advance(self, connected: Collection[str], now: float) -> Effects:
        for member, request in self._requests.items():
            if now < request.retry_at:
                continue
            helpers = sorted(set(connected) - request.tried - {member})
            request.helper, request.next_index = helpers[0] if helpers else None, 0
            request.retry_at = now + self._patience
            if request.helper is None:
                if request.tried and not request.reported:
                    request.reported = True
                    yield Log(
                        f"{member} needs {request.item[:22]!r}, and no connected member has it. If "
                        "every site has lost its state, restore one site's kit from a backup.",
                        logging.ERROR,
                    )
                request.tried.clear()
                continue
            request.tried.add(request.helper)
            want = wire.Want(item=request.item, member=member)
            yield SendDown((request.helper,), wire.Down(want=want))
