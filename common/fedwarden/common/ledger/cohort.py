"""A cohort: the signed ready messages of those whose updates are summed."""

import hashlib
from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.secure_sum.masks import agree

MAX_SAMPLES = 10**10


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
        run = history.charter.run
        for statement in self.ready:
            check_ready(statement, history)
        # A smaller cohort would show its members each other's updates.
        if len(self.ready) < run.min_cohort:
            raise PeerError(f"a cohort of {len(self.ready)} is below the minimum, {run.min_cohort}")
        self.members = tuple(statement.signer for statement in self.ready)
        self.mask_keys = [statement.says.ready.mask_key for statement in self.ready]
        # The ready messages name the round and attempt, so this digest is unique to them.
        hashes = (hashlib.sha256(statement.signed.body).digest() for statement in self.ready)
        self.digest = hashlib.sha256(b"".join(hashes)).digest()
        samples = {s.signer: min(s.says.ready.samples, run.max_weight) for s in self.ready}
        self.weights = {name: count / sum(samples.values()) for name, count in samples.items()}
