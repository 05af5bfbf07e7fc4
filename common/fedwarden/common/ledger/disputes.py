"""Two members who report different projections of the mask that they share."""

from collections.abc import Iterable
from itertools import combinations

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.secure_sum.masks import KEY_BYTES, Pair

Projections = dict[str, dict[str, int]]  # By the member who signed it, and then by its peer.


def projections(cohort: Cohort, statements: Iterable[Verified]) -> Projections:
    """What each member says of each of its masks, if it speaks of them all."""
    return {
        s.signer: dict(zip(cohort.peers(s.signer), s.says.projections.masks, strict=True))
        for s in statements
        if s.signer in cohort.members and len(s.says.projections.masks) == len(cohort.members) - 1
    }


def first_conflict(cohort: Cohort, said: Projections) -> tuple[str, ...]:
    """The first pair whose statements differ. At least one of the two is lying."""
    return next(
        ((a, b) for a, b in combinations(cohort.members, 2) if said[a][b] != said[b][a]), ()
    )


def disclosed(cohort: Cohort, conflict: tuple[str, ...], statement: Verified) -> Pair | None:
    """The pair's secret, if the statement holds the private key that its signer announced."""
    owner, private = statement.signer, statement.says.disclosure
    if owner not in conflict or len(private) != KEY_BYTES:
        return None
    (peer,), key = set(conflict) - {owner}, X25519PrivateKey.from_private_bytes(private)
    if key.public_key().public_bytes_raw() != cohort.mask_key(owner, peer):
        return None
    return Pair.of(owner, key, peer, cohort.mask_key(peer, owner))
