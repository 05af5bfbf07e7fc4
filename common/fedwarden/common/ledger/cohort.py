"""A cohort: the signed ready messages of those whose updates are summed."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.limits import MAX_SAMPLES
from fedwarden.common.secure_sum.masks import agree


def nonce_hash(nonce: bytes) -> bytes:
    return hashlib.sha256(b"fedwarden nonce\0" + nonce).digest()


def check_ready(statement: Verified, history: History) -> None:
    """Refuse a ready message that may not be part of this attempt's cohort."""
    if statement.kind != "ready" or statement.signer not in history.invited:
        raise PeerError(f"{statement.signer} is not invited to this round")
    if not 1 <= statement.says.ready.samples <= MAX_SAMPLES:
        raise PeerError(f"{statement.signer} claims {statement.says.ready.samples} samples")


def check_mask_key(statement: Verified) -> None:
    """Refuse a key that would make the rest of the cohort give up the attempt."""
    agree(X25519PrivateKey.generate(), statement.says.ready.mask_key)


class Cohort:
    """A cohort that the charter allows.

    Raises:
        PeerError: It is too small, or has a member who was not invited.
    """

    def __init__(self, ready: Iterable[Verified], history: History) -> None:
        self.ready = sorted(ready, key=lambda statement: statement.signer)
        self._charter, run = history.charter, history.charter.run
        for statement in self.ready:
            check_ready(statement, history)
        # A smaller cohort would show its members each other's updates.
        if len(self.ready) < run.min_cohort:
            raise PeerError(f"a cohort of {len(self.ready)} is below the minimum, {run.min_cohort}")
        self.members = tuple(statement.signer for statement in self.ready)
        self.mask_keys = {s.signer: s.says.ready.mask_key for s in self.ready}
        # The ready messages name the round and attempt, so this digest is unique to them.
        hashes = (hashlib.sha256(statement.signed.body).digest() for statement in self.ready)
        self.digest = hashlib.sha256(b"".join(hashes)).digest()
        samples = {s.signer: min(s.says.ready.samples, run.max_weight) for s in self.ready}
        self.weights = {name: count / sum(samples.values()) for name, count in samples.items()}

    def nonces(self, reveals: Iterable[Verified]) -> dict[str, bytes]:
        """The revealed nonces that are the ones their members committed to."""
        hashes = {statement.signer: statement.says.ready.nonce_hash for statement in self.ready}
        revealed = {statement.signer: statement.says.reveal.nonce for statement in reveals}
        return {n: nonce for n, nonce in revealed.items() if nonce_hash(nonce) == hashes.get(n)}

    def draw(self, reveals: Iterable[Verified], chunks: int) -> int:
        """The chunk to sample. One honest member's nonce makes it unpredictable."""
        nonces = self.nonces(reveals)
        if lacking := [name for name in self.members if name not in nonces]:
            raise PeerError(f"the draw lacks the committed nonce of {', '.join(lacking)}")
        parts = (
            hashlib.sha256(b"fedwarden draw\0" + nonces[name]).digest() for name in self.members
        )
        return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()) % chunks

    def kept(self, statements: Iterable[Verified]) -> tuple[str, ...]:
        """The kept set that a majority of the roster signed; empty if there is none."""
        votes = Counter(
            tuple(s.says.kept.places) for s in statements if s.says.kept.cohort == self.digest
        )
        places = next((p for p, count in votes.items() if count >= self._charter.quorum), ())
        kept = tuple(name for place, name in enumerate(self.members) if place in places)
        return kept if len(kept) >= self._charter.run.min_cohort else ()
