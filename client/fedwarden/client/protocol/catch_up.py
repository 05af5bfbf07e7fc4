"""Fetching checkpoints and the group secret from other members, sealed end to end."""

import logging

from fedwarden.client.protocol.store import ClientStore, matches_name, model_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.limits import PARCEL_BYTES, max_parcels
from fedwarden.common.membership.identity import Identity, seal
from fedwarden.common.protocol.effects import Effects, Log, SendUp, Write
from fedwarden.proto.v1 import federation_pb2 as wire


class CatchUp:
    """Asks for one missing item at a time, and serves the others' requests."""

    def __init__(self, identity: Identity, history: History, store: ClientStore) -> None:
        self._identity, self._history, self._store = identity, history, store
        self._asked: tuple[bytes, str] | None = None
        self._parts: list[bytes] = []

    @property
    def missing(self) -> str:
        """The most urgent item that this client lacks, or "" if there is none."""
        items = self._store.shared
        if self._history.ended:
            items = [model_name(self._history.model.digest)] if self._history.start else []
        return next((item for item in items if item not in self._store.blobs), "")

    def ask(self) -> Effects:
        """Tell the coordinator what is missing, if that has changed. At the end, say so anyway."""
        request = (self._history.head if self._history.ended else b"", self.missing)
        if request != (self._asked or (b"", "")):
            self._asked, self._parts = request, []
            yield SendUp(wire.Up(parent=self._history.head, want=wire.Want(item=request[1])))

    def serve(self, want: wire.Want) -> Effects:
        convicted = self._history.members.is_convicted(want.member)
        member = None if convicted else self._history.charter.roster.get(want.member)
        parcel = wire.Parcel(item=want.item, member=want.member)
        # This client's own update and triggers are blobs too, and are never given out.
        if not member or want.item not in self._store.shared or want.item not in self._store.blobs:
            yield SendUp(wire.Up(parcel=parcel))
            return
        content = self._store.blobs[want.item]
        starts = range(0, len(content), PARCEL_BYTES)
        parcel.count = len(starts)
        for parcel.index, start in enumerate(starts):
            parcel.sealed = seal(
                content[start : start + PARCEL_BYTES], member, self._purpose(parcel)
            )
            yield SendUp(wire.Up(parcel=parcel))

    def receive(self, parcel: wire.Parcel) -> Effects:
        if not self._asked or not parcel.item or parcel.item != self._asked[1]:
            return
        if parcel.index == 0:  # Another helper may have taken over.
            self._parts = []
        if parcel.index != len(self._parts):
            return
        try:
            content = self._add(parcel)
        except PeerError as error:
            yield Log(f"catching up: {error}; asking another member", logging.WARNING)
            self._asked = None
            return
        if content:
            yield Write(parcel.item, content)
            yield Log(f"caught up: received {parcel.item[:22]} from another member")

    def _add(self, parcel: wire.Parcel) -> bytes | None:
        values = self._history.start.values if self._history.start else 0
        part = self._identity.unseal(parcel.sealed, self._purpose(parcel))
        if len(part) > PARCEL_BYTES or parcel.count > max_parcels(values):
            raise PeerError("a delivery is larger than the model allows")
        self._parts.append(part)
        if len(self._parts) < parcel.count:
            return None
        content, self._parts = b"".join(self._parts), []
        if not matches_name(parcel.item, content):
            raise PeerError("a delivery does not match the ledger")
        return content

    def _purpose(self, parcel: wire.Parcel) -> bytes:
        federation = self._history.charter.federation
        return f"fedwarden parcel {federation} {parcel.item} {parcel.index}/{parcel.count}".encode()
