"""A client's handlers for an inspection: each member's upload, measured along one vector.

The measure of an upload, less those of its masks, is the measure of its update. That is one number,
which an honest member's bound limits, and the numbers add up to the measure of the sum.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.protocol import uploads
from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.inbox import Handler, Script, StepInbox
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import disputes
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.phases import Phase
from fedwarden.common.secure_sum import masks, quantisation, signed
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class Inspecting:
    """One inspection. Each phase leaves the next what it needs."""

    _attempt: Attempt
    _inspection: pb.Inspection
    _vector: NDArray[np.float32]  # Whole numbers.
    _said: disputes.Projections
    _conflict: tuple[str, ...]

    def __init__(self, inbox: StepInbox) -> None:
        self._inbox = inbox

    @property
    def handlers(self) -> dict[Phase, Handler]:
        return {
            phases.PROJECT: self._project,
            phases.DISCLOSE: self._disclose,
            phases.FIND: self._find,
        }

    def _project(self) -> Script[None]:
        inbox = self._inbox
        assert inbox.history.sums.inspection
        self._attempt = attempt = yield from Attempt.begin(inbox)
        self._inspection = inbox.history.sums.inspection
        yield from inbox.until_held(self._inspection.vector)
        self._vector = inbox.store.model(self._inspection.vector).values
        if attempt.contributes:
            own = pb.Projections(masks=[self._measure_mask(pair) for pair in attempt.masks.pairs])
            yield from inbox.sign_and_send("projections", own)

    def _disclose(self) -> Script[None]:
        inbox, attempt, cohort = self._inbox, self._attempt, self._attempt.cohort
        self._said = disputes.projections(
            cohort, (yield from inbox.bundle("projections", cohort.members))
        )
        if len(self._said) < len(cohort.members):
            raise PeerError("a member's projections leave out a mask")
        # Only two signed statements that conflict open a key, never silence. One of the two members
        # is then dishonest, and knew this mask already.
        self._conflict = disputes.first_conflict(cohort, self._said)
        if attempt.name in self._conflict:
            (peer,) = set(self._conflict) - {attempt.name}
            yield from inbox.sign_and_send("disclosure", attempt.key(peer).private_bytes_raw())

    def _find(self) -> Script[None]:
        if self._inbox.has_signed("findings"):
            yield from self._inbox.send_again("findings")
            return
        findings = yield from (
            self._settle_conflict() if self._conflict else self._measure_updates()
        )
        yield from self._inbox.sign_and_send("findings", findings)

    def _settle_conflict(self) -> Script[pb.Findings]:
        cohort, (first, second) = self._attempt.cohort, self._conflict
        offered = yield from self._inbox.bundle("disclosure")
        pairs = (disputes.disclosed(cohort, self._conflict, statement) for statement in offered)
        if not (pair := next(filter(None, pairs), None)):
            raise PeerError(f"the mask key that {first} or {second} announced was not disclosed")
        true = self._measure_mask(pair)
        liars = [a for a, b in ((first, second), (second, first)) if self._said[a][b] != true]
        return pb.Findings(convicted=liars, offence=pb.LIED_ABOUT_A_MASK)

    def _measure_updates(self) -> Script[pb.Findings]:
        members, fixed_point = self._attempt.cohort.members, self._attempt.fixed_point
        inspection, enquiry = self._inspection, self._inbox.history.sums.enquiry
        measures = {}
        for name, digest in zip(members, inspection.uploads, strict=True):
            measures[name] = yield from self._measure_update(name, digest)
        group, square = inspection.group, int(quantisation.squares(self._vector.astype(np.int32)))
        # Cauchy-Schwarz, in whole numbers.
        limits = {name: square * fixed_point.member_limit(name, group) ** 2 for name in members}
        if over := [name for name in members if measures[name] ** 2 > limits[name]]:
            return pb.Findings(convicted=over, offence=pb.BROKE_ITS_BOUND)
        claims = zip(members, inspection.claims, strict=False)
        if false := [name for name, claim in claims if claim != measures[name]]:
            return pb.Findings(convicted=false, offence=pb.OPENED_A_FALSE_SAMPLE)
        if not enquiry or inspection.vector != enquiry.direction:
            return pb.Findings()
        most = {name: math.sqrt(square) * fixed_point.share(name, group) for name in members}
        return pb.Findings(cosines=[measures[n] / (most[n] or math.inf) for n in members])

    def _measure_update(self, member: str, digest: bytes) -> Script[int]:
        parts: list[int] = []

        def measure(index: int, data: bytes) -> None:
            masked = signed.decrypt(self._attempt.secret, data)
            parts.append(signed.project(self._vector[signed.span(index)], masked))

        yield from uploads.receive(self._inbox, wire.SIGNED, member, digest, measure)
        hidden = sum(masks.sign(member, peer) * mask for peer, mask in self._said[member].items())
        return signed.centred(sum(parts) - hidden)

    def _measure_mask(self, pair: masks.Pair) -> int:
        return signed.project_mask(
            self._vector, pair.stream(self._attempt.cohort.digest, b"signed")
        )
