"""A client's handlers for the step in which it trains and declares its update."""

import logging
import secrets

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model import fixed_point
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol import screening, uploads
from fedwarden.client.protocol.attempt import nonce
from fedwarden.client.protocol.inbox import AbandonedError, Script, StepInbox
from fedwarden.client.protocol.interfaces import TrainingError
from fedwarden.client.protocol.store import local_name, secret_name, seed_name, update_name
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.ledger.cohort import nonce_hash
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol.effects import Effects, Log, Write
from fedwarden.common.secure_sum import declared, quantisation
from fedwarden.common.secure_sum.masks import KEY_BYTES, mask_key
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

UNCHANGED = "training changed no parameter. A loop must optimise the model that it is given."


def train(inbox: StepInbox) -> Script[None]:
    """Train unless the update is stored already, and declare it."""
    history, store = inbox.history, inbox.store

    def too_late() -> bool:
        return inbox.decided or inbox.has("declaration bundle")

    yield from inbox.until(lambda: secret_name(history.key) in store.blobs)
    yield from inbox.until_held(history.subject)
    if inbox.identity.name not in history.invited or too_late():
        return
    if not inbox.has_signed("declaration"):
        _check_loss(inbox)
        model = store.model(history.subject)
        while (update := (yield from _update(inbox, model))) is None:
            # A zero update would sit this member out, and two sums would then differ by it.
            inbox.may_retry = False
            yield from inbox.send(decline=wire.Decline())
            yield from inbox.until(lambda: inbox.may_retry or too_late())
            if too_late():
                return
        yield from _declare(inbox, model, update)
    else:
        yield from inbox.send_again("declaration")
    if history.selects:
        yield from uploads.send(inbox, wire.SAMPLE)


def _update(inbox: StepInbox, model: Checkpoint) -> Script[NDArray[np.float32] | None]:
    history, learner, name = inbox.history, inbox.learner, update_name(inbox.history.work)
    if name in inbox.store.blobs:
        return np.frombuffer(inbox.store.blobs[name], np.float32)
    if history.repeated:
        yield from inbox.send(decline=wire.Decline())
        raise AbandonedError("this client has lost the update that is to be repeated")
    try:
        if history.step is Step.ROUND:
            triggers = inbox.store.triggers()
            update = learner.train(
                model, history.round + 1, history.attempt + inbox.retries, triggers
            )
        elif history.step is Step.UNLEARN:
            accused = history.open_incident.labels
            update = learner.unlearn(model, history.round, accused, inbox.store.triggers())
        else:
            incident = history.incidents[-1]
            finding = inbox.store.finding(incident.audits[0])
            update = learner.direction(model, incident.labels, finding.triggers if finding else ())
        _check_finite(update, model)
    except TrainingError as error:
        yield Log(f"no update for round {history.round + 1}: {error}", logging.ERROR)
        return None
    if history.step is Step.ROUND:
        if local := learner.local_state():
            yield Write(local_name(history.round + 1), local)
        if not fixed_point.norms(update, model.layout)[PARAMETERS]:
            yield Log(UNCHANGED, logging.WARNING)
    # Stored before it is declared: under the same masks, another update would lie open.
    yield Write(name, update.tobytes())
    return update


def _declare(inbox: StepInbox, model: Checkpoint, update: NDArray[np.float32]) -> Effects:
    history, layout, seed = inbox.history, model.layout, secrets.token_bytes(KEY_BYTES)
    yield Write(seed_name(history.height), seed)
    keys = (mask_key(seed, peer) for peer in (history.invited if history.signs else [""]))
    declaration = pb.Declaration(
        mask_keys=[key.public_key().public_bytes_raw() for key in keys],
        norms=[declared.norm_level(norm) for norm in fixed_point.norms(update, layout)],
        peaks=declared.peak_levels(quantisation.peaks(update, layout.sizes)),
        nonce_hash=nonce_hash(nonce(seed)) if history.screened else b"",
    )
    if history.selects:
        declaration.sample = yield from screening.store_first_sample(inbox, update)
    yield from inbox.sign_and_send("declaration", declaration, samples=inbox.learner.samples)


def _check_loss(inbox: StepInbox) -> None:
    """A site's data can look like another kind of task, as when no patient has two labels."""
    own, agreed = inbox.learner.description.loss, inbox.history.started.task.loss
    if own and agreed and own != agreed:
        raise SetupError(
            f"from this site's data the inferred loss is {own}, but the others train with "
            f"{agreed}. Check the targets, or give the Task a loss(model, batch)."
        )


def _check_finite(update: NDArray[np.float32], model: Checkpoint) -> None:
    peaks = quantisation.peaks(update, model.layout.sizes)
    for index in np.flatnonzero(~(peaks < declared.LARGEST)):
        problem = "NaN" if np.isnan(peaks[index]) else "an infinite or enormous value"
        name = model.layout.averaged[index][0].names[0]
        raise TrainingError(
            f"training left {problem} in {name}, so nothing was sent and the last certified model "
            "is kept. Lower the learning rate, and check the data."
        )
