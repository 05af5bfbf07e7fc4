"""A client's handlers for the phases of a round: train, join the encrypted sum, scan and report."""

import hashlib
import logging
import secrets
from dataclasses import dataclass
from functools import partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.advance import advance
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol import screening
from fedwarden.client.protocol.exchange import Exchange
from fedwarden.client.protocol.inbox import AbandonedError, Handler, Script, StepInbox
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.protocol.store import secret_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort, nonce_hash
from fedwarden.common.ledger.steps import Step
from fedwarden.common.ledger.tallies import LOSS_SCALE
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Effects, Log, Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum import quantisation
from fedwarden.common.secure_sum.channel import ChecksumError
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

KEY_BYTES = 32
MAX_LOSS = 1e9  # Of one site. A full cohort's total then fits 64 bits.


@dataclass(frozen=True)
class _Contribution:
    """What a member of the cohort brings."""

    update: NDArray[np.float32]
    masks: Masks


class Round:
    """One attempt at a round, or at unlearning. Each phase leaves the next what it needs."""

    _model: Checkpoint  # The one that the round starts from.
    _cohort: Cohort
    _own: _Contribution | None = None  # None at a client that only checks and votes.
    _ranges: NDArray[np.float32]  # Each tensor's fixed-point range.
    _exchange: Exchange  # Of the update.
    _chunk: int  # The one drawn for screening.
    _total: NDArray[np.int32]  # The average update, in whole units of each tensor's range.
    _heavy_chunk: int | None = None

    def __init__(self, inbox: StepInbox) -> None:
        self._inbox, self._history, self._store = inbox, inbox.history, inbox.store
        self._name = inbox.identity.name

    @property
    def handlers(self) -> dict[Phase, Handler]:
        handlers: dict[Phase, Handler] = {
            phases.TRAIN: self._train,
            phases.SCALE: self._scale,
            phases.MASKED_UPLOAD: self._masked_upload,
            phases.STORED_UPLOAD: self._stored_upload,
            phases.DRAW: self._draw,
            phases.SCREEN: self._screen,
            phases.SCAN: self._scan,
        }
        return {phase: partial(self._while_readable, run) for phase, run in handlers.items()}

    def _while_readable(self, handler: Handler) -> Script[None]:
        try:
            yield from handler()
        except ChecksumError as error:
            yield Write(self._store.spoiled, b"")
            # Where the checksum failed depends on the key, so only this client's log says it.
            yield Log(
                f"refused the sum of {', '.join(self._cohort.members)}: {error}. The coordinator "
                "altered it, or a member uploaded junk; the last certified model is kept.",
                logging.ERROR,
            )
            yield from self._inbox.sign_and_send("scan", pb.Scan(verdict=pb.UNREADABLE))
            raise AbandonedError("the sum was unreadable") from None

    def _train(self) -> Script[None]:
        inbox, history, blobs = self._inbox, self._history, self._store.blobs
        yield from inbox.until(lambda: secret_name(history.key) in blobs)
        yield from inbox.until_held(history.subject)
        # Each failed decryption could tell the coordinator a little about the key, so after one
        # this client decrypts nothing more until the secret has changed.
        if self._store.spoiled in blobs:
            yield from inbox.send(decline=wire.Decline())
            yield from inbox.sign_and_send("scan", pb.Scan(verdict=pb.UNREADABLE))
            raise AbandonedError("a sum under the present group secret was unreadable")
        self._model = self._store.model(history.subject)
        if inbox.has_signed("ready"):
            yield from inbox.send_again("ready")
        elif self._name in history.invited and not (inbox.has("cohort") or inbox.decided):
            yield from self._get_ready()
        ready = (yield from inbox.message("cohort")).cohort.ready
        self._cohort = cohort = Cohort(statements.verify_all(ready, history), history)
        if self._name in cohort.members:
            # Uploads to two cohorts would let their sums be subtracted.
            yield from inbox.commit("cohort", cohort.digest)
            if not (stored := blobs.get(self._store.step_item("update"))):
                raise AbandonedError("this client has lost the update that it announced")
            key = X25519PrivateKey.from_private_bytes(stored[:KEY_BYTES])
            update = np.frombuffer(stored, np.float32, offset=KEY_BYTES)
            self._own = _Contribution(update, Masks(self._name, key, cohort.mask_keys))

    def _get_ready(self) -> Effects:
        inbox, history, triggers = self._inbox, self._history, self._store.triggers()
        learner, model = inbox.learner, self._model
        try:
            if history.step is Step.UNLEARN:
                accused = history.open_incident.labels
                update = learner.unlearn(model, history.round, accused, triggers)
            else:
                update = learner.train(model, history.round + 1, history.attempt, triggers)
            _check_finite(update, model)
        except TrainingError as error:
            yield Log(f"no update for round {history.round + 1}: {error}", logging.ERROR)
            yield from inbox.send(decline=wire.Decline())
            return
        # Stored together before the key is announced: after a restart, the same masks must
        # cover the same update, or the difference of the two uploads would lie open.
        key = secrets.token_bytes(KEY_BYTES)
        yield Write(self._store.step_item("update"), b"".join([key, update.data]))
        public = X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()
        promise = nonce_hash(self._nonce) if phases.DRAW.applies(history) else b""
        ready = pb.Ready(mask_key=public, samples=learner.samples, nonce_hash=promise)
        yield from inbox.sign_and_send("ready", ready)

    def _scale(self) -> Script[None]:
        inbox, own, layout = self._inbox, self._own, self._model.layout
        exchange = Exchange(inbox, self._cohort, wire.SCALE, b"scale")
        if own:
            peaks = quantisation.peaks(own.update, layout.sizes)
            yield from exchange.upload(quantisation.marks(peaks), own.masks)
        histogram = yield from exchange.download()
        self._ranges = quantisation.ranges(histogram, len(self._cohort.members))
        agreed = hashlib.sha256(self._ranges.tobytes()).digest()
        if own:
            for index in np.flatnonzero(peaks > self._ranges):
                yield Log(
                    f"this site's change to {layout.averaged[index][0].names[0]} is thousands of "
                    "times the cohort's median, and was clipped",
                    logging.WARNING,
                )
            yield from inbox.commit("scale", agreed)
        self._exchange = Exchange(inbox, self._cohort, wire.UPDATE, agreed)

    def _masked_upload(self) -> Script[None]:
        if self._own:
            yield from self._exchange.upload(self._quantised(self._own), self._own.masks)
        self._total = yield from self._exchange.download()

    def _stored_upload(self) -> Script[None]:
        if self._own and not self._inbox.has("fixed"):
            memory = self._exchange.channel.total  # The sum overwrites it later.
            laid = Strata.of(self._history).spread(self._quantised(self._own), out=memory)
            yield from self._exchange.upload(laid, masks=None)
        yield from self._inbox.message("fixed")

    def _draw(self) -> Script[None]:
        if self._own:
            yield from self._inbox.sign_and_send("reveal", pb.Reveal(nonce=self._nonce))
        bundle = (yield from self._inbox.message("draw")).draw
        reveals = statements.verify_all(bundle.statements, self._history)
        self._chunk = self._cohort.draw(reveals, Strata.of(self._history).chunks)

    def _screen(self) -> Script[None]:
        inbox, cohort, strata = self._inbox, self._cohort, Strata.of(self._history)
        if inbox.has_signed("kept"):
            yield from inbox.send_again("kept")
        elif not inbox.has("kept"):
            yield from screening.vote(
                inbox, self._model, cohort, self._exchange.channel, self._chunk, self._ranges
            )
        bundle = (yield from inbox.message("kept")).kept
        if not (kept := cohort.kept(statements.verify_all(bundle.statements, self._history))):
            raise PeerError("a kept set that no majority signed")
        # Sums over two kept sets could be subtracted.
        yield from inbox.commit("kept set", repr(kept).encode())
        laid = yield from self._exchange.download(kept)
        self._total, self._heavy_chunk = strata.gather(laid), strata.heavy_chunk(laid)
        # The kept members' weights add up to less than one. Wider units make up for that.
        self._ranges = self._ranges / np.float32(sum(cohort.weights[name] for name in kept))
        del self._exchange  # Frees the laid-out copy.

    def _scan(self) -> Script[None]:
        inbox, run = self._inbox, self._history.charter.run
        # The momentum of a backdoored model is tainted, so unlearning starts without it.
        unlearning = self._history.step is Step.UNLEARN
        rate, momentum = (1, 0) if unlearning else (run.server_rate, run.server_momentum)
        after = advance(self._model, self._total, self._ranges, rate, momentum)
        yield from self._store.write_model(after)
        if inbox.has_signed("scan"):
            yield from inbox.send_again("scan")
        elif not inbox.decided:
            yield from self._report(after)

    def _report(self, after: Checkpoint) -> Effects:
        learner, cohort = self._inbox.learner, self._cohort
        if self._heavy_chunk is None:
            finding = learner.scan(self._model, after)
        else:  # Honest updates do not do this, so no audit may clear it.
            reason = f"a member packed its update into chunk {self._heavy_chunk} to evade screening"
            finding = Finding(verdict="ruined", reason=reason)
        if finding.verdict != "clean":
            yield Log(f"scan: {finding.verdict}: {finding.reason}", logging.WARNING)
        scan = pb.Scan(
            cohort=cohort.digest, model=after.digest, verdict=finding.vote, labels=finding.labels
        )
        if self._own:
            quality = learner.quality(after)
            loss = round(min(MAX_LOSS, quality.loss) * LOSS_SCALE)  # A NaN becomes the limit.
            figures = np.array([quality.correct, quality.examples, loss])
            masked = figures + self._own.masks.stream(cohort.digest, b"metrics")(len(figures))
            scan.masked_metrics.extend(masked.view(np.uint64).tolist())
        yield from self._inbox.sign_and_send("scan", scan)

    def _quantised(self, own: _Contribution) -> NDArray[np.int32]:
        weight = self._cohort.weights[self._name]
        return quantisation.quantise(own.update, self._model.layout.sizes, self._ranges, weight)

    @property
    def _nonce(self) -> bytes:
        """This member's share in the draw."""
        history = self._history
        return self._inbox.identity.secret(f"{history.charter.federation} {history.height}")


def _check_finite(update: NDArray[np.float32], model: Checkpoint) -> None:
    peaks = quantisation.peaks(update, model.layout.sizes)
    for index in np.flatnonzero(~(peaks < quantisation.LARGEST)):
        problem = "NaN" if np.isnan(peaks[index]) else "an infinite or enormous value"
        name = model.layout.averaged[index][0].names[0]
        raise TrainingError(
            f"training left {problem} in {name}, so nothing was sent and the last certified model "
            "is kept. Lower the learning rate, and check the data."
        )
