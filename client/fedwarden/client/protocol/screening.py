"""A client's part in screening: the first samples, which pick a cohort, and those opened later."""

import hashlib
import logging
from collections.abc import Generator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.protocol import second_look, uploads
from fedwarden.client.protocol.attempt import Attempt, nonce
from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import declarations
from fedwarden.common.ledger.cohort import declarations_digest, nonce_hash
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effect, Log
from fedwarden.common.screening import samples, selection
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

WEAK_SAMPLE = 1024  # Values. With fewer, docs/results.md shows more attackers getting through.
_LARGEST_CLAIM = 2**24  # No honest value reaches it, and a cohort's worth cannot overflow.
Coordinates = NDArray[np.int64]


def first_coordinates(inbox: StepInbox) -> Coordinates:
    """They follow from the model, so that a retry shows no others."""
    history = inbox.history
    count = phases.sample_size(history, wire.SAMPLE)
    return samples.coordinates(history.started.values, count, history.subject)


def store_first_sample(
    inbox: StepInbox, update: NDArray[np.float32]
) -> Generator[Effect, None, bytes]:
    return _store(inbox, wire.SAMPLE, update[first_coordinates(inbox)])


def vote(inbox: StepInbox) -> Script[None]:
    """Run the charter's rule on the first samples, and sign whom it keeps."""
    history, charter = inbox.history, inbox.history.charter
    declared = sorted((yield from inbox.bundle("declaration")), key=lambda s: s.signer)
    if inbox.has_signed("kept"):
        yield from inbox.send_again("kept")
        return
    declarations.check(declared, history)
    if not declarations.complete((statement.signer for statement in declared), history):
        raise PeerError("too few declarations for a cohort")
    digests = {statement.signer: statement.says.declaration.sample for statement in declared}
    rows = yield from _receive(inbox, wire.SAMPLE, digests)
    if inbox.decided:
        return
    model, at = inbox.store.model(history.subject), first_coordinates(inbox)
    # BatchNorm's statistics follow each site's data, and would make honest sites look odd.
    learned = model.layout.learned_at(at)
    if not history.round and learned.sum() < WEAK_SAMPLE:
        yield Log(
            f"the sample has only {learned.sum()} values, and under {WEAK_SAMPLE} lets more "
            "attackers through; the admin can raise screening.budget",
            logging.WARNING,
        )
    yield from second_look.remember(inbox, digests, rows[:, learned])
    known = history.members.weights
    weights = np.array([known.get(s.signer, s.says.samples) for s in declared], float)
    custom = charter.screening.rule == "custom"
    rule = inbox.learner.rule if custom else selection.rule(charter.screening)
    assert rule
    seen = rows[:, learned], model.values[at[learned]].astype(float), weights / weights.sum()
    earlier = [history.sums.records[name] for name in digests]
    records = selection.records(earlier, *seen, charter.screening)
    places = selection.select(rule, *seen, history.members.smallest_cohort, records)
    kept = pb.Kept(
        declarations=declarations_digest(statement.signed for statement in declared),
        members=[declared[place].signer for place in places],
        records=records,
    )
    yield from inbox.sign_and_send("kept", kept)


@dataclass(frozen=True)
class Opened:
    """What each member says it put into the sum at the drawn coordinates, in whole units."""

    at: Coordinates
    values: NDArray[np.int64]

    def mismatch(self, total: NDArray[np.integer]) -> int | None:
        """The first place in the sample at which they do not add up to the sum."""
        return next(iter(np.flatnonzero(self.values.sum(0) != total[self.at]).tolist()), None)


def draw(inbox: StepInbox, attempt: Attempt, total: NDArray[np.integer]) -> Script[Coordinates]:
    """Fresh coordinates, which nobody can know before every member holds this very sum."""
    cohort, held = attempt.cohort, hashlib.sha256(total.data).digest()
    if attempt.contributes:
        yield from inbox.sign_and_send("reveal", pb.Reveal(nonce=nonce(attempt.seed), sum=held))
    reveals = {s.signer: s.says.reveal for s in (yield from inbox.bundle("reveal", cohort.members))}
    for name, reveal in reveals.items():
        if nonce_hash(reveal.nonce) != cohort.declarations[name].nonce_hash:
            raise PeerError(f"the draw lacks the nonce that {name} committed to")
        if reveal.sum != held:
            raise PeerError(f"{name} holds another sum than this client")
    seed = b"".join(hashlib.sha256(reveals[name].nonce).digest() for name in cohort.members)
    count = phases.sample_size(inbox.history, wire.OPENING)
    return samples.coordinates(len(total), count, seed)


def commit(inbox: StepInbox, attempt: Attempt, at: Coordinates) -> Script[None]:
    """Sign for this member's values before it sees the others', so that none can fit its own."""
    if attempt.contributes and inbox.has_signed("committed"):
        yield from inbox.send_again("committed")
    elif attempt.contributes:
        digest = yield from _store(inbox, wire.OPENING, attempt.quantised()[at].astype(np.float32))
        yield from inbox.sign_and_send("committed", digest)


def open_samples(inbox: StepInbox, attempt: Attempt, at: Coordinates) -> Script[Opened]:
    members = attempt.cohort.members
    digests = {s.signer: s.says.committed for s in (yield from inbox.bundle("committed", members))}
    if attempt.contributes:
        yield from uploads.send(inbox, wire.OPENING)
    rows = yield from _receive(inbox, wire.OPENING, {name: digests[name] for name in members})
    return Opened(at, np.rint(rows.clip(-_LARGEST_CLAIM, _LARGEST_CLAIM)).astype(np.int64))


def _store(
    inbox: StepInbox, vector: wire.Vector.ValueType, sample: NDArray[np.float32]
) -> Generator[Effect, None, bytes]:
    sealed = samples.seal(inbox.store.secret, _context(inbox, inbox.identity.name), sample)
    return uploads.store(inbox, vector, [sealed])


def _receive(
    inbox: StepInbox, vector: wire.Vector.ValueType, digests: Mapping[str, bytes]
) -> Script[NDArray[np.float64]]:
    """One row for each member."""
    sealed: list[bytes] = []
    for name, digest in digests.items():
        yield from uploads.receive(inbox, vector, name, digest, lambda _, data: sealed.append(data))
    secret, count = inbox.store.secret, phases.sample_size(inbox.history, vector)
    pairs = zip(digests, sealed, strict=True)
    return np.array([samples.unseal(secret, _context(inbox, n), s, count) for n, s in pairs], float)


def _context(inbox: StepInbox, member: str) -> bytes:
    """Stops a member from passing another's sample off as its own."""
    return inbox.history.head + member.encode()
