"""A client's part in each step other than a round."""

import logging
import secrets

from fedwarden.client.checkpoint import Checkpoint
from fedwarden.client.desk import Desk, Script
from fedwarden.client.findings import Finding
from fedwarden.client.ports import Reference
from fedwarden.client.round import Round
from fedwarden.client.shelf import commitment, finding_name, secret_name
from fedwarden.common.effects import Keep, Log
from fedwarden.common.errors import PeerError
from fedwarden.common.identity import seal
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.history import Step
from fedwarden.proto.v1 import ledger_pb2 as pb

SECRET_BYTES = 32
COSTLY_DROP = 0.03
LAST_LOSS_RISE = 1.1
# These keep a statement within its size limit.
MAX_LISTED_LABELS = 5000
MAX_LISTED_SPLICES = 1000


def run(desk: Desk) -> Script:
    """The script of the step that the history is at. It can be started again from the top."""
    yield from desk.until(lambda: desk.opened)
    if not desk.decided:
        desk.learner.follow(desk.history.charter)
    match desk.history.step:
        case Step.KEY:
            yield from _key(desk)
        case Step.START:
            yield from _start(desk)
        case Step.ROUND | Step.UNLEARN:
            yield from Round(desk).run()
        case Step.AUDIT | Step.CONFIRM:
            yield from _audit(desk)
        case Step.REMEDY:
            yield from _remedy(desk)


def _key(desk: Desk) -> Script:
    history = desk.history
    members, purpose = history.charter.members, b"fedwarden group secret" + history.head
    if desk.identity.name == history.dealer and not desk.decided:
        secret = secrets.token_bytes(SECRET_BYTES)
        copies = [seal(secret, member, purpose) for member in members]
        yield from desk.say("deal", pb.Deal(commitment=commitment(secret), copies=copies))
    yield from desk.until(lambda: desk.deal)
    assert desk.deal
    # Unsigned, a deal could be the coordinator's own.
    dealt = statements.verify(desk.deal, history)
    if (dealt.signer, dealt.kind) != (history.dealer, "deal"):
        raise PeerError(f"a deal that {history.dealer} did not make")
    copy_for = dict(zip(history.charter.roster, dealt.says.deal.copies, strict=False))
    try:
        secret = desk.identity.unseal(copy_for.get(desk.identity.name, b""), purpose)
        if len(secret) != SECRET_BYTES or commitment(secret) != dealt.says.deal.commitment:
            raise PeerError("it is not the secret that was announced")
    except PeerError as error:
        yield Log(f"{history.dealer} dealt a bad copy of the group secret: {error}", logging.ERROR)
        yield from desk.say("opened", pb.Opened())
        return
    yield Keep(secret_name(commitment(secret)), secret)
    yield from desk.say("opened", pb.Opened(commitment=commitment(secret)))


def _start(desk: Desk) -> Script:
    model = desk.learner.starting_model(reseed=desk.history.attempt > 0)
    yield from desk.shelf.keep_model(model)
    layout = model.layout
    start = pb.Start(
        model=model.digest,
        layout=layout.digest,
        values=len(model.values),
        tensors=len(layout.sizes),
        layers=layout.layers,
    )
    yield from desk.say("start", start)


def _references(desk: Desk, newest: int | None = None) -> list[Reference]:
    marks = [mark for mark in desk.history.references if newest is None or mark.round <= newest]
    return [Reference(mark.round, desk.shelf.model(mark.digest), mark.audited) for mark in marks]


def _audit(desk: Desk) -> Script:
    history, shelf = desk.history, desk.shelf
    yield from desk.until_held(*history.needed)
    model, incident, newest = shelf.model(history.subject), history.incident, None
    if incident and incident.unlearned:
        model = shelf.model(incident.unlearned)
    elif incident and incident.splice:
        newest = incident.splice.base  # Later models may hold the backdoor, and would excuse it.
        model = model.splice(_references(desk, newest)[0].model, incident.splice.cut)
        yield from shelf.keep_model(model)
    if desk.has_said("audit"):
        yield from desk.repeat("audit")
    elif not desk.decided:
        accused = incident.labels if incident and incident.unlearned else ()
        finding = desk.learner.audit(model, _references(desk, newest), accused)
        if finding.verdict == "clean" and _spoils_the_end(desk, model):
            finding = Finding(verdict="ruined", reason="the last round made the model worse")
        if finding.triggers:
            yield Keep(finding_name(history.height), finding.to_bytes())
        if finding.verdict != "clean":
            yield Log(f"audit: {finding.verdict}: {finding.reason}", logging.WARNING)
        audit = pb.Audit(
            model=model.digest,
            verdict=finding.vote,
            labels=finding.labels[:MAX_LISTED_LABELS],
            unexamined=finding.unexamined[:MAX_LISTED_LABELS],
        )
        yield from desk.say("audit", audit)


def _spoils_the_end(desk: Desk, model: Checkpoint) -> bool:
    """Whether the last round raised an alarm and the loss too. No later round can mend that."""
    history, charter = desk.history, desk.history.charter
    last = history.round >= charter.run.rounds and history.step is Step.AUDIT
    if not (
        last and history.incident and history.model.round and charter.defence.profile == "default"
    ):
        return False
    before = desk.learner.quality(desk.shelf.model(history.model.digest))
    return desk.learner.quality(model).loss > LAST_LOSS_RISE * before.loss


def _remedy(desk: Desk) -> Script:
    history, shelf = desk.history, desk.shelf
    yield from desk.until_held(*history.needed)
    if desk.decided:
        return
    height = history.open_incident.audits[0]
    finding = shelf.finding(height)
    if finding and not finding.curve:
        curve = desk.learner.splices(shelf.model(history.subject), _references(desk), finding)
        finding = finding.model_copy(update={"curve": tuple(curve)})
        yield Keep(finding_name(height), finding.to_bytes())
    points = finding.curve if finding else ()
    accepted = [pb.Splice(base=point.base, cut=point.cut) for point in points if point.accepted]
    best = max((point.accuracy for point in points if point.accepted), default=0)
    costly = any(point.accuracy > best + COSTLY_DROP for point in points)
    yield from desk.say("cuts", pb.Cuts(accepted=accepted[:MAX_LISTED_SPLICES], costly=costly))
