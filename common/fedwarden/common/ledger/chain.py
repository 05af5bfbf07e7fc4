"""A verified ledger: certificates that chain back to the charter."""

import hashlib
from collections.abc import Iterable, Sequence, Set

from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import HaltedError, PeerError, StorageError
from fedwarden.common.ledger import amendments, decisions, rules, summary
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.statements import parse, verify_all
from fedwarden.proto.v1 import ledger_pb2 as pb


class Chain:
    """Admits only entries that follow the head and that a quorum endorsed."""

    def __init__(
        self, charter: Charter, charter_digest: bytes, stored: Iterable[bytes] = ()
    ) -> None:
        self._founding = charter, charter_digest
        self.history = History(charter, charter_digest)
        self.certificates: list[bytes] = []
        self.heads = [charter_digest]  # The head at each height.
        self._checked: pb.Certificate | None = None
        self.extend(stored)

    def extend(self, stored: Iterable[bytes]) -> None:
        """Verify and append certificates from this party's own disk."""
        for serialised in stored:
            try:
                self.append(parse(pb.Certificate, serialised))
            except PeerError as error:
                raise StorageError(
                    f"entry {self.history.height} of the ledger does not verify: {error}. Restore "
                    "state/ledger.db from a backup, or copy another party's."
                ) from None

    def origin(self) -> History:
        """The history before any entry."""
        return History(*self._founding)

    def records(self) -> list[summary.Record]:
        """Each entry in its context."""
        return summary.replay(self.origin(), self.certificates)

    def check_next(self, certificate: pb.Certificate) -> None:
        """Refuse anything but a valid certificate for the next entry."""
        if certificate != self._checked:
            _endorsers(certificate, self.history)
            self._checked = certificate

    def append(self, certificate: pb.Certificate) -> pb.Entry:
        """Verify the next certificate and advance the history."""
        self.check_next(certificate)
        self._checked = None
        entry = self.history.apply(certificate.entry)
        self.certificates.append(certificate.SerializeToString())
        self.heads.append(self.history.head)
        return entry

    def check_old(self, certificate: pb.Certificate, height: int) -> None:
        """Compare a certificate with ours at a height that we have passed.

        Raises:
            HaltedError: Both are valid, and they differ.
        """
        if hashlib.sha256(certificate.entry).digest() == self.heads[height + 1]:
            return
        earlier = Chain(*self._founding, self.certificates[:height])
        ours = pb.Certificate.FromString(self.certificates[height])
        both = _endorsers(certificate, earlier.history) & _endorsers(ours, earlier.history)
        raise HaltedError(
            f"two conflicting certificates exist for ledger entry {height}, so the coordinator has "
            f"shown clients different histories. Both were signed by {', '.join(sorted(both))}. "
            "Keep every kit as evidence, and found a new federation without them."
        )


def _endorsers(certificate: pb.Certificate, history: History) -> set[str]:
    entry = parse(pb.Entry, certificate.entry)
    rules.following(history.rules, entry.format)
    if (entry.height, entry.parent) != (history.height, history.head):
        raise PeerError("an entry does not follow the one before it")
    if entry.HasField("amendment"):  # No quorum can change the charter without the admin.
        amendments.successor(entry.amendment, history.charter)
    elif history.ended:
        raise PeerError("an entry follows the end of the run")
    if entry.HasField("findings"):  # A conviction lowers its own quorum, so it must be proved here.
        decisions.check(history, certificate.entry)
    digest = hashlib.sha256(certificate.entry).digest()
    endorsements = verify_all(certificate.endorsements, history)
    if any(statement.says.endorsement.entry != digest for statement in endorsements):
        raise PeerError("an entry is not the one that was endorsed")
    names = {statement.signer for statement in endorsements}
    if lacking := shortfall(history, entry, names, certificate.charters):
        raise PeerError(f"an entry has {len(names)} of {len(names) + lacking} endorsements")
    return names


def shortfall(
    history: History,
    entry: pb.Entry,
    endorsers: Set[str],
    charters: Sequence[pb.SignedCharter] = (),
) -> int:
    """How many more endorsements would certify `entry`.

    Args:
        charters: The admin's next charters. If members who are gone leave no quorum, all who stay
            under the last of these can certify without them.
    """
    members, convicting = history.members, entry.findings.convicted
    if rules.following(history.rules, entry.format).majority_certifies:
        return max(0, members.majority - len(endorsers))
    lacking = max(0, members.quorum(convicting) - len(endorsers - set(convicting)))
    if not charters:
        return lacking
    newest = history.charter
    for signed in charters:
        newest = amendments.successor(signed, newest)
    staying = newest.staying(history.charter).intersection(members.active)
    most_stay = 2 * len(staying) > len(members.active)
    return min(lacking, len(staying - endorsers)) if most_stay else lacking
