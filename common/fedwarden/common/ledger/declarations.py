"""Which declarations may make up the next cohort."""

from collections import Counter
from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.bounds import GROUPS
from fedwarden.common.ledger.cohort import declarations_digest
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import Verified
from fedwarden.common.limits import MAX_SAMPLES
from fedwarden.common.secure_sum import declared
from fedwarden.common.secure_sum.masks import KEY_BYTES, agree
from fedwarden.proto.v1 import ledger_pb2 as pb


def check_claim(statement: Verified) -> None:
    if not 1 <= statement.says.samples <= MAX_SAMPLES:
        raise PeerError(f"{statement.signer} claims {statement.says.samples} samples")


def check(statements: Iterable[Verified], history: History) -> None:
    """Refuse a declaration that may not be part of the next cohort."""
    invited, repeated = history.invited, history.repeated
    keys, peaks = len(invited) if history.signs else 1, declared.peak_count(history.started.tensors)
    for statement in statements:
        name, says = statement.signer, statement.says.declaration
        if statement.kind != "declaration" or name not in invited:
            raise PeerError(f"{name} is not invited to this round")
        check_claim(statement)
        if (
            [len(key) for key in says.mask_keys] != [KEY_BYTES] * keys
            or (len(says.norms), len(says.peaks)) != (len(GROUPS), peaks)
            or max(says.norms) > declared.MAX_NORM_LEVEL
            or max(says.peaks) > declared.MAX_PEAK_LEVEL
        ):
            raise PeerError(f"the declaration of {name} is malformed")
        # Otherwise a member could make room for what it had uploaded, once it was found out.
        before = repeated.declarations[name] if repeated else says
        if (says.norms, says.peaks) != (before.norms, before.peaks):
            raise PeerError(f"{name} declares another update than the one that is being repeated")


def check_mask_keys(statement: Verified) -> None:
    """Refuse a key that would make the rest of the cohort abandon the attempt."""
    own = X25519PrivateKey.generate()
    for key in statement.says.declaration.mask_keys:
        agree(own, key)


def complete(names: Iterable[str], history: History) -> bool:
    """Whether the declarations of these members are enough for a cohort."""
    count = len(set(names))
    everyone = history.charter.run.waits or history.repeated
    return count >= history.members.smallest_cohort and (
        count == len(history.invited) or not everyone
    )


def kept(
    declarations: list[Verified], votes: Iterable[Verified], history: History
) -> pb.CohortOutcome | None:
    """The cohort that a majority's screening rule keeps, if there is one."""
    digest = declarations_digest(statement.signed for statement in declarations)
    ballots = (vote.says.kept for vote in votes if vote.says.kept.declarations == digest)
    counts = Counter((tuple(ballot.members), tuple(ballot.records)) for ballot in ballots)
    chosen, records = next(
        (v for v, n in counts.items() if n >= history.members.majority), ((), ())
    )
    declaring = {statement.signer for statement in declarations}
    members = [name for name in history.invited if name in chosen and name in declaring]
    enough = len(members) >= history.members.smallest_cohort
    return pb.CohortOutcome(members=members, records=records) if enough else None
