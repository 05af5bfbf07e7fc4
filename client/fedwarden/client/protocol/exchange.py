"""A client's side of the encrypted sums of one attempt at a round."""

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effects
from fedwarden.common.secure_sum.channel import Channel
from fedwarden.common.secure_sum.chunks import piece_count
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire


class Exchange:
    """One vector's way up to the coordinator, and its sum's way down.

    Reading raises `ChecksumError` if what it decrypts is not what the cohort uploaded.

    Args:
        purpose: Tells this sum from every other one of the cohort, and so separates their masks.
    """

    def __init__(
        self, inbox: StepInbox, cohort: Cohort, vector: "wire.Sum.ValueType", purpose: bytes
    ) -> None:
        self._inbox, self._vector = inbox, vector
        length = phases.length(inbox.history, vector)
        self.channel = Channel(inbox.store.secret, cohort.digest + purpose, cohort.members, length)

    def upload(self, values: NDArray[np.int32], masks: Masks | None) -> Effects:
        inbox = self._inbox
        # A sum that is already arriving has this client's upload in it.
        if not inbox.has_piece(self._vector, 0) and not inbox.decided:
            for index, data in enumerate(self.channel.upload(inbox.identity.name, values, masks)):
                yield from inbox.send(upload=wire.Piece(sum=self._vector, index=index, data=data))

    def download(self, members: tuple[str, ...] = ()) -> Script[NDArray[np.int32]]:
        """The sum of these members' uploads, or by default of the whole cohort's."""
        for index in range(piece_count(len(self.channel.total))):
            self.channel.read(index, (yield from self._inbox.piece(self._vector, index)), members)
        return self.channel.total
