"""A client's handlers for the step in which a cohort's updates are summed, checked and scanned."""

import logging
import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model import fixed_point
from fedwarden.client.model.advance import advance
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol import measuring, screening, second_look, uploads
from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.inbox import AbandonedError, Handler, Script, StepInbox
from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effects, Log, Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.common.secure_sum import quantisation, signed
from fedwarden.common.secure_sum.channel import Channel, ChecksumError
from fedwarden.common.secure_sum.chunks import piece_count
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class Summing:
    """One attempt at a sum. Each phase leaves the next what it needs."""

    _attempt: Attempt
    _total: NDArray[np.integer]  # In whole units.
    _uploads: list[bytes]  # The digests of a signed sum's uploads.
    _drawn: screening.Coordinates
    _opened: screening.Opened | None = None

    def __init__(self, inbox: StepInbox) -> None:
        self._inbox, self._history, self._store = inbox, inbox.history, inbox.store

    @property
    def handlers(self) -> dict[Phase, Handler]:
        return {
            phases.PACKED_UPLOAD: self._packed_upload,
            phases.SIGNED_UPLOAD: self._signed_upload,
            phases.DRAW: self._draw,
            phases.COMMIT: lambda: screening.commit(self._inbox, self._attempt, self._drawn),
            phases.OPEN: self._open,
            phases.SCAN: self._scan,
        }

    def _begin(self) -> Script[Attempt]:
        self._attempt = attempt = yield from Attempt.begin(self._inbox)
        if attempt.contributes:
            yield from attempt.check_update()
            if (shrink := min(attempt.cohort.shrink(attempt.name))) < 1:
                yield Log(
                    f"this site's update is far longer than the others', and is scaled to "
                    f"{shrink:.0%}. Check its learning rate and the scale of its inputs.",
                    logging.WARNING,
                )
        return attempt

    def _packed_upload(self) -> Script[None]:
        inbox, attempt = self._inbox, (yield from self._begin())
        cohort, values = attempt.cohort, len(attempt.model.values)
        channel = Channel(attempt.secret, cohort.digest, cohort.members, values)
        # A sum that is already arriving has this client's upload in it.
        if attempt.contributes and not inbox.has_piece(wire.UPDATE, 0) and not inbox.decided:
            pieces = channel.upload(attempt.name, attempt.quantised(), attempt.masks)
            for index, data in enumerate(pieces):
                yield from inbox.send(piece=wire.Piece(vector=wire.UPDATE, index=index, data=data))
        # Each failed decryption could tell the coordinator a little about the key, so after one
        # this client decrypts no packed sum until the secret has changed.
        if self._store.spoiled in self._store.blobs:
            yield from self._refuse(
                "an earlier one under the same group secret failed its checksum"
            )
        try:
            for index in range(piece_count(values)):
                channel.read(index, (yield from inbox.piece(wire.UPDATE, index)))
        except ChecksumError as error:
            yield Write(self._store.spoiled, b"")
            yield from self._refuse(str(error))
        self._total = channel.total

    def _signed_upload(self) -> Script[None]:
        inbox, attempt = self._inbox, (yield from self._begin())
        cohort = attempt.cohort
        if attempt.contributes and not inbox.has("uploaded bundle") and not inbox.decided:
            digest = b""
            if not inbox.has_signed("uploaded"):
                mask = attempt.masks.stream(cohort.digest, b"signed")
                pieces = signed.encrypt(attempt.secret, attempt.quantised(), mask)
                digest = yield from uploads.store(inbox, wire.SIGNED, pieces)
            yield from inbox.sign_and_send("uploaded", digest)
            yield from uploads.send(inbox, wire.SIGNED)
        said = {
            s.signer: s.says.uploaded for s in (yield from inbox.bundle("uploaded", cohort.members))
        }
        self._uploads = [said[name] for name in cohort.members]
        total = np.zeros(len(attempt.model.values), np.int64)

        def add(index: int, data: bytes) -> None:
            part = total[signed.span(index)]
            part += signed.decrypt(attempt.secret, data)[: len(part)]

        for name in cohort.members:
            yield from uploads.receive(inbox, wire.SIGNED, name, said[name], add)
        signed.centre(total)
        self._total = total

    def _draw(self) -> Script[None]:
        self._drawn = yield from screening.draw(self._inbox, self._attempt, self._total)

    def _open(self) -> Script[None]:
        self._opened = yield from screening.open_samples(self._inbox, self._attempt, self._drawn)

    def _scan(self) -> Script[None]:
        inbox, attempt, opened = self._inbox, self._attempt, self._opened
        layout, units = attempt.model.layout, attempt.fixed_point.units
        if attempt.cohort.signed and (inspection := (yield from self._inspection())):
            scan = pb.Scan(verdict=pb.UNREADABLE, inspection=inspection)
            yield from inbox.sign_and_send("scan", scan)
            return
        total = self._total.astype(np.int32, copy=False)
        norms = fixed_point.norms(total, layout, units)
        if not attempt.cohort.signed:
            if not attempt.fixed_point.within_bound(norms):
                yield from self._refuse("it is longer than the declared updates could make it")
            if opened and opened.mismatch(total) is not None:
                yield from self._refuse("the members' opened samples do not add up to it")
        if attempt.cohort.purpose is Step.DIRECTION:
            # Liars can choose this sum. Its length must be fixed, and it must leave the buffers
            # alone, or an honest update's measure along it could pass that update's limit.
            scale = 2**quantisation.RANGE_BITS / (norms[PARAMETERS] or math.inf)
            factors = np.where(layout.groups == PARAMETERS, units * scale, 0)
            direction = np.rint(total * factors.repeat(layout.sizes)).astype(np.float32)
            yield from self._store.write_model(vector := Checkpoint.of_vector(layout, direction))
            yield from inbox.sign_and_send("scan", pb.Scan(model=vector.digest, verdict=pb.CLEAN))
            return
        run = self._history.charter.run
        # The momentum of a backdoored model is tainted, so unlearning starts without it.
        unlearning = attempt.cohort.purpose is Step.UNLEARN
        rate, momentum = (1, 0) if unlearning else (run.server_rate, run.server_momentum)
        after = advance(attempt.model, total, units, rate, momentum)
        if not unlearning:
            after = self._store.with_local(after, self._history.round + 1)
        yield from self._store.write_model(after)
        if inbox.has_signed("scan"):
            yield from inbox.send_again("scan")
        elif not inbox.decided:
            yield from self._report(after, attempt.cohort.coherence(norms[PARAMETERS]))

    def _inspection(self) -> Script[pb.Inspection | None]:
        """What to measure the signed uploads along, if there is a reason to."""
        attempt, opened, enquiry = self._attempt, self._opened, self._history.sums.enquiry
        total, layout = self._total.astype(np.int64, copy=False), attempt.model.layout
        inspection = partial(pb.Inspection, uploads=self._uploads)
        claims: list[int] = []
        if broken := attempt.fixed_point.witness(total):
            group, values = broken
        elif opened and (place := opened.mismatch(total)) is not None:
            values, claims = np.zeros(len(total), np.float32), opened.values[:, place].tolist()
            values[opened.at[place]] = 1
            group = int(layout.groups[layout.tensors_at(opened.at)[place]])
        elif attempt.cohort.purpose is not Step.REPEAT:
            return None
        elif enquiry and enquiry.direction:
            return inspection(vector=enquiry.direction, group=PARAMETERS)
        else:
            group, learned = PARAMETERS, (layout.groups == PARAMETERS).repeat(layout.sizes)
            values = np.where(learned, total, 0).astype(np.float32)
        yield from self._store.write_model(vector := Checkpoint.of_vector(layout, values))
        return inspection(vector=vector.digest, group=group, claims=claims)

    def _report(self, after: Checkpoint, coherence: float) -> Effects:
        inbox, attempt = self._inbox, self._attempt
        finding = inbox.learner.scan(attempt.model, after)
        if finding.verdict != "clean":
            yield Log(f"scan: {finding.verdict}: {finding.reason}", logging.WARNING)
        scan = pb.Scan(
            model=after.digest,
            coherence=coherence,
            verdict=finding.vote,
            labels=finding.labels,
        )
        if opened := self._opened:
            first = second_look.first_samples(inbox, attempt.cohort)
            names = yield from second_look.flagged(inbox, attempt, first, opened.at, opened.values)
            scan.MergeFrom(pb.Scan(flagged=names, lacks_samples=first is None))
        if attempt.contributes:
            scan.shares.extend((yield from measuring.shares(inbox, attempt, after)))
        yield from inbox.sign_and_send("scan", scan)

    def _refuse(self, reason: str) -> Effects:
        """Report a packed sum as unreadable, so that it is repeated with signed uploads."""
        # Why it failed can depend on the key, so only this client's log says it.
        yield Log(
            f"refused the sum: {reason}. The coordinator altered it, or a member cheated. It will "
            "be repeated in a form that shows which.",
            logging.ERROR,
        )
        yield from self._inbox.sign_and_send("scan", pb.Scan(verdict=pb.UNREADABLE))
        raise AbandonedError("the sum was unreadable")
