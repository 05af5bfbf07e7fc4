"""What a client brings to one cohort's sum and to its inspection."""

from functools import cached_property

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from fedwarden.client.model.fixed_point import FixedPoint
from fedwarden.client.protocol.inbox import AbandonedError, Script, StepInbox
from fedwarden.client.protocol.store import secret_name, seed_name, update_name
from fedwarden.common.secure_sum.keystream import derive
from fedwarden.common.secure_sum.masks import Masks, Pair, mask_key
from fedwarden.proto.v1 import federation_pb2 as wire


def nonce(seed: bytes) -> bytes:
    """A member's share in the draw of a screened round."""
    return derive(seed, 32, b"nonce")


class Attempt:
    """The open cohort, as one client sees it.

    Attributes:
        model: The one that the updates start from.
        contributes: Whether this client is a member of the cohort. Otherwise it only checks.
    """

    def __init__(self, inbox: StepInbox) -> None:
        self._inbox, self._blobs, self.name = inbox, inbox.store.blobs, inbox.identity.name
        self.cohort, self.secret = inbox.history.sums.open, inbox.store.secret
        self.model = inbox.store.model(self.cohort.subject)
        self.fixed_point = FixedPoint(self.cohort, self.model.layout)
        self.contributes = self.name in self.cohort.members

    @classmethod
    def begin(cls, inbox: StepInbox) -> Script[Attempt]:
        """Wait for the group secret and the model, which catching up will bring."""
        history = inbox.history
        yield from inbox.until(lambda: secret_name(history.key) in inbox.store.blobs)
        yield from inbox.until_held(history.sums.open.subject)
        return cls(inbox)

    @cached_property
    def seed(self) -> bytes:
        """The secret behind the mask keys and the nonce that this client declared."""
        seed, peer = self._blobs.get(seed_name(self.cohort.height)), self.cohort.peers(self.name)[0]
        # A client that lost its state may have drawn another seed for the same step since.
        public = seed and self._key(seed, peer).public_key().public_bytes_raw()
        if not seed or public != self.cohort.mask_key(self.name, peer):
            raise AbandonedError("this client has lost the keys that it declared")
        return seed

    def check_update(self) -> Script[None]:
        """Tell the coordinator if this member cannot upload, so that the round starts afresh."""
        try:
            if self.seed and update_name(self.cohort.work) not in self._blobs:
                raise AbandonedError("this client has lost the update that it declared")
        except AbandonedError:
            yield from self._inbox.send(decline=wire.Decline())
            raise

    def key(self, peer: str) -> X25519PrivateKey:
        return self._key(self.seed, peer)

    @cached_property
    def masks(self) -> Masks:
        """Its pairs come in the order of `cohort.peers`."""
        cohort, name, peers = self.cohort, self.name, self.cohort.peers(self.name)
        keys = map(self.key, peers) if cohort.signed else [self.key(peers[0])] * len(peers)
        pairs = zip(peers, keys, strict=True)
        return Masks(Pair.of(name, key, peer, cohort.mask_key(peer, name)) for peer, key in pairs)

    def quantised(self) -> NDArray[np.int32]:
        update = np.frombuffer(self._blobs[update_name(self.cohort.work)], np.float32)
        return self.fixed_point.quantise(self.name, update)

    def _key(self, seed: bytes, peer: str) -> X25519PrivateKey:
        return mask_key(seed, peer if self.cohort.signed else "")
