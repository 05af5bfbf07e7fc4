"""A client's part in a round: train, join the encrypted sum, scan the result and report."""

import logging
import secrets

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.desk import Desk, Script
from fedwarden.client.exchange import Exchange, Share
from fedwarden.client.findings import Finding
from fedwarden.client.ports import TrainingError
from fedwarden.client.shelf import secret_name
from fedwarden.common.effects import Effects, Keep, Log
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort, nonce_hash
from fedwarden.common.ledger.history import Step
from fedwarden.common.ledger.summary import LOSS_SCALE
from fedwarden.common.secure_sum import scale
from fedwarden.common.secure_sum.channel import ChecksumError
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

KEY_BYTES = 32
MAX_LOSS = 1e9


class Round:
    """One attempt at a round, or at unlearning."""

    def __init__(self, desk: Desk) -> None:
        self._desk, self._history, self._shelf = desk, desk.history, desk.shelf
        self._name = desk.identity.name

    def run(self) -> Script:
        desk, history, vault = self._desk, self._history, self._shelf.vault
        yield from desk.until(lambda: secret_name(history.key) in vault)
        yield from desk.until_held(history.subject)
        # Each failed decryption could tell the coordinator a little about the key, so after one
        # this client decrypts nothing more until the secret has changed.
        if self._shelf.spoiled in vault:
            yield from desk.send(decline=wire.Decline())
            yield from desk.say("scan", pb.Scan(verdict=pb.UNREADABLE))
            return
        model = self._shelf.model(history.subject)
        if desk.has_said("ready"):
            yield from desk.repeat("ready")
        elif self._name in history.invited and not (desk.cohort or desk.decided):
            yield from self._train(model)
        yield from desk.until(lambda: desk.cohort)
        assert desk.cohort
        cohort = Cohort(statements.verify_all(desk.cohort.ready, history), history)
        try:
            yield from self._exchange(model, cohort)
        except ChecksumError as error:
            yield Keep(self._shelf.spoiled, b"")
            yield Log(
                f"refused the sum of {', '.join(cohort.members)}: {error}. The coordinator altered "
                "it, or a member uploaded junk; the last certified model is kept.",
                logging.ERROR,
            )
            yield from desk.say("scan", pb.Scan(verdict=pb.UNREADABLE))

    def _train(self, model: Checkpoint) -> Effects:
        desk, history, triggers = self._desk, self._history, self._shelf.triggers()
        try:
            if history.step is Step.UNLEARN:
                update = desk.learner.unlearn(
                    model, history.round, history.open_incident.labels, triggers
                )
            else:
                update = desk.learner.train(model, history.round + 1, history.attempt, triggers)
            _check_finite(update, model)
        except TrainingError as error:
            yield Log(f"no update for round {history.round + 1}: {error}", logging.ERROR)
            yield from desk.send(decline=wire.Decline())
            return
        # Stored together before the key is announced: after a restart, the same masks must
        # cover the same update, or the difference of the two uploads would lie open.
        key = secrets.token_bytes(KEY_BYTES)
        yield Keep(self._shelf.note("update"), b"".join([key, update.data]))
        public = X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()
        promise = nonce_hash(self._nonce) if history.screened else b""
        ready = pb.Ready(mask_key=public, samples=desk.learner.samples, nonce_hash=promise)
        yield from desk.say("ready", ready)

    @property
    def _nonce(self) -> bytes:
        history = self._history
        return self._desk.identity.nonce(f"{history.charter.federation} {history.height}")

    def _exchange(self, model: Checkpoint, cohort: Cohort) -> Script:
        desk, share = self._desk, None
        if self._name in cohort.members:
            # Uploads to two cohorts would let their sums be subtracted.
            yield from desk.commit("cohort", cohort.digest)
            stored = self._shelf.vault[self._shelf.note("update")]
            key = X25519PrivateKey.from_private_bytes(stored[:KEY_BYTES])
            masks = Masks(self._name, key, cohort.mask_keys)
            share = Share(np.frombuffer(stored, np.float32, offset=KEY_BYTES), masks, self._nonce)
        total = yield from Exchange(desk, model, cohort, share).run()
        run = self._history.charter.run
        # The momentum of a backdoored model is tainted, so unlearning starts without it.
        pace = (
            (1, 0) if self._history.step is Step.UNLEARN else (run.server_rate, run.server_momentum)
        )
        after = model.advance(total.steps, total.limits, *pace)
        yield from self._shelf.keep_model(after)
        if desk.has_said("scan"):
            yield from desk.repeat("scan")
        elif not desk.decided:
            if total.heavy_chunk is None:
                finding = desk.learner.scan(model, after)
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
            quality = self._desk.learner.quality(after)
            loss = round(min(MAX_LOSS, quality.loss) * LOSS_SCALE)  # A NaN becomes the limit.
            figures = np.array([quality.correct, quality.examples, loss])
            masked = figures + masks.stream(cohort.digest, b"metrics")(len(figures))
            scan.masked_metrics.extend(masked.view(np.uint64).tolist())
        yield from self._desk.say("scan", scan)


def _check_finite(update: NDArray[np.float32], model: Checkpoint) -> None:
    peaks = scale.peaks(update, model.layout.sizes)
    for index in np.flatnonzero(~(peaks < scale.LARGEST)):
        problem = "NaN" if np.isnan(peaks[index]) else "an infinite or enormous value"
        name = model.layout.averaged[index][0].names[0]
        raise TrainingError(
            f"training left {problem} in {name}, so nothing was sent and the last certified model "
            "is kept. Lower the learning rate, and check the data."
        )
