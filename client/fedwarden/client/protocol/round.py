"""A client's part in a round: train, join the encrypted sum, scan the result and report."""

import logging
import secrets

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.exchange import Exchange, Share
from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.protocol.store import secret_name
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort, nonce_hash
from fedwarden.common.ledger.history import Step
from fedwarden.common.ledger.summary import LOSS_SCALE
from fedwarden.common.protocol.effects import Effects, Log, Write
from fedwarden.common.secure_sum import quantisation
from fedwarden.common.secure_sum.channel import ChecksumError
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

KEY_BYTES = 32
MAX_LOSS = 1e9


class Round:
    """One attempt at a round, or at unlearning."""

    def __init__(self, inbox: StepInbox) -> None:
        self._inbox, self._history, self._store = inbox, inbox.history, inbox.store
        self._name = inbox.identity.name

    def run(self) -> Script:
        inbox, history, blobs = self._inbox, self._history, self._store.blobs
        yield from inbox.until(lambda: secret_name(history.key) in blobs)
        yield from inbox.until_held(history.subject)
        # Each failed decryption could tell the coordinator a little about the key, so after one
        # this client decrypts nothing more until the secret has changed.
        if self._store.spoiled in blobs:
            yield from inbox.send(decline=wire.Decline())
            yield from inbox.sign_and_send("scan", pb.Scan(verdict=pb.UNREADABLE))
            return
        model = self._store.model(history.subject)
        if inbox.has_signed("ready"):
            yield from inbox.send_again("ready")
        elif self._name in history.invited and not (inbox.cohort or inbox.decided):
            yield from self._train(model)
        yield from inbox.until(lambda: inbox.cohort)
        assert inbox.cohort
        cohort = Cohort(statements.verify_all(inbox.cohort.ready, history), history)
        try:
            yield from self._exchange(model, cohort)
        except ChecksumError as error:
            yield Write(self._store.spoiled, b"")
            yield Log(
                f"refused the sum of {', '.join(cohort.members)}: {error}. The coordinator altered "
                "it, or a member uploaded junk; the last certified model is kept.",
                logging.ERROR,
            )
            yield from inbox.sign_and_send("scan", pb.Scan(verdict=pb.UNREADABLE))

    def _train(self, model: Checkpoint) -> Effects:
        inbox, history, triggers = self._inbox, self._history, self._store.triggers()
        try:
            if history.step is Step.UNLEARN:
                update = inbox.learner.unlearn(
                    model, history.round, history.open_incident.labels, triggers
                )
            else:
                update = inbox.learner.train(model, history.round + 1, history.attempt, triggers)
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
        promise = nonce_hash(self._nonce) if history.screened else b""
        ready = pb.Ready(mask_key=public, samples=inbox.learner.samples, nonce_hash=promise)
        yield from inbox.sign_and_send("ready", ready)

    @property
    def _nonce(self) -> bytes:
        history = self._history
        return self._inbox.identity.nonce(f"{history.charter.federation} {history.height}")

    def _exchange(self, model: Checkpoint, cohort: Cohort) -> Script:
        inbox, share = self._inbox, None
        if self._name in cohort.members:
            # Uploads to two cohorts would let their sums be subtracted.
            yield from inbox.commit("cohort", cohort.digest)
            stored = self._store.blobs[self._store.step_item("update")]
            key = X25519PrivateKey.from_private_bytes(stored[:KEY_BYTES])
            masks = Masks(self._name, key, cohort.mask_keys)
            share = Share(np.frombuffer(stored, np.float32, offset=KEY_BYTES), masks, self._nonce)
        total = yield from Exchange(inbox, model, cohort, share).run()
        run = self._history.charter.run
        # The momentum of a backdoored model is tainted, so unlearning starts without it.
        pace = (
            (1, 0) if self._history.step is Step.UNLEARN else (run.server_rate, run.server_momentum)
        )
        after = model.advance(total.steps, total.limits, *pace)
        yield from self._store.write_model(after)
        if inbox.has_signed("scan"):
            yield from inbox.send_again("scan")
        elif not inbox.decided:
            if total.heavy_chunk is None:
                finding = inbox.learner.scan(model, after)
            else:  # Honest updates do not do this, so no audit may clear it.
                reason = (
                    f"a member packed its update into chunk {total.heavy_chunk} to evade screening"
                )
                finding = Finding(verdict="ruined", reason=reason)
            yield from self._report(finding, after, cohort, share.masks if share else None)

    def _report(
        self, finding: Finding, after: Checkpoint, cohort: Cohort, masks: Masks | None
    ) -> Effects:
        if finding.verdict != "clean":
            yield Log(f"scan: {finding.verdict}: {finding.reason}", logging.WARNING)
        scan = pb.Scan(
            cohort=cohort.digest, model=after.digest, verdict=finding.vote, labels=finding.labels
        )
        if masks:
            quality = self._inbox.learner.quality(after)
            loss = round(min(MAX_LOSS, quality.loss) * LOSS_SCALE)  # A NaN becomes the limit.
            figures = np.array([quality.correct, quality.examples, loss])
            masked = figures + masks.stream(cohort.digest, b"metrics")(len(figures))
            scan.masked_metrics.extend(masked.view(np.uint64).tolist())
        yield from self._inbox.sign_and_send("scan", scan)


def _check_finite(update: NDArray[np.float32], model: Checkpoint) -> None:
    peaks = quantisation.peaks(update, model.layout.sizes)
    for index in np.flatnonzero(~(peaks < quantisation.LARGEST)):
        problem = "NaN" if np.isnan(peaks[index]) else "an infinite or enormous value"
        name = model.layout.averaged[index][0].names[0]
        raise TrainingError(
            f"training left {problem} in {name}, so nothing was sent and the last certified model "
            "is kept. Lower the learning rate, and check the data."
        )
