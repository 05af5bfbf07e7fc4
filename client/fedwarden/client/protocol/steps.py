"""A client's part in each step other than a round."""

import logging
import secrets

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.protocol.round import Round
from fedwarden.client.protocol.store import commitment, finding_name, secret_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.history import Step
from fedwarden.common.membership.identity import seal
from fedwarden.common.protocol.effects import Log, Write
from fedwarden.proto.v1 import ledger_pb2 as pb

SECRET_BYTES = 32
COSTLY_DROP = 0.03
LAST_LOSS_RISE = 1.1
# These keep a statement within its size limit.
MAX_LISTED_LABELS = 5000
MAX_LISTED_SPLICES = 1000


def run(inbox: StepInbox) -> Script:
    """The script of the step that the history is at. It can be started again from the top."""
    yield from inbox.until(lambda: inbox.opened)
    if not inbox.decided:
        inbox.learner.follow(inbox.history.charter)
    match inbox.history.step:
        case Step.KEY:
            yield from _key(inbox)
        case Step.START:
            yield from _start(inbox)
        case Step.ROUND | Step.UNLEARN:
            yield from Round(inbox).run()
        case Step.AUDIT | Step.CONFIRM:
            yield from _audit(inbox)
        case Step.REMEDY:
            yield from _remedy(inbox)


def _key(inbox: StepInbox) -> Script:
    history = inbox.history
    members, purpose = history.charter.members, b"fedwarden group secret" + history.head
    if inbox.identity.name == history.dealer and not inbox.decided:
        secret = secrets.token_bytes(SECRET_BYTES)
        copies = [seal(secret, member, purpose) for member in members]
        yield from inbox.sign_and_send(
            "deal", pb.Deal(commitment=commitment(secret), copies=copies)
        )
    yield from inbox.until(lambda: inbox.deal)
    assert inbox.deal
    # Unsigned, a deal could be the coordinator's own.
    dealt = statements.verify(inbox.deal, history)
    if (dealt.signer, dealt.kind) != (history.dealer, "deal"):
        raise PeerError(f"a deal that {history.dealer} did not make")
    copy_for = dict(zip(history.charter.roster, dealt.says.deal.copies, strict=False))
    try:
        secret = inbox.identity.unseal(copy_for.get(inbox.identity.name, b""), purpose)
        if len(secret) != SECRET_BYTES or commitment(secret) != dealt.says.deal.commitment:
            raise PeerError("it is not the secret that was announced")
    except PeerError as error:
        yield Log(f"{history.dealer} dealt a bad copy of the group secret: {error}", logging.ERROR)
        yield from inbox.sign_and_send("opened", pb.Opened())
        return
    yield Write(secret_name(commitment(secret)), secret)
    yield from inbox.sign_and_send("opened", pb.Opened(commitment=commitment(secret)))


def _start(inbox: StepInbox) -> Script:
    model = inbox.learner.starting_model(reseed=inbox.history.attempt > 0)
    yield from inbox.store.write_model(model)
    layout = model.layout
    start = pb.Start(
        model=model.digest,
        layout=layout.digest,
        values=len(model.values),
        tensors=len(layout.sizes),
        layers=layout.layers,
    )
    yield from inbox.sign_and_send("start", start)


def _references(inbox: StepInbox, newest: int | None = None) -> list[Reference]:
    marks = [mark for mark in inbox.history.references if newest is None or mark.round <= newest]
    return [Reference(mark.round, inbox.store.model(mark.digest), mark.audited) for mark in marks]


def _audit(inbox: StepInbox) -> Script:
    history, store = inbox.history, inbox.store
    yield from inbox.until_held(*history.needed)
    model, incident, newest = store.model(history.subject), history.incident, None
    if incident and incident.unlearned:
        model = store.model(incident.unlearned)
    elif incident and incident.splice:
        newest = incident.splice.base  # Later models may hold the backdoor, and would excuse it.
        model = model.splice(_references(inbox, newest)[0].model, incident.splice.cut)
        yield from store.write_model(model)
    if inbox.has_signed("audit"):
        yield from inbox.send_again("audit")
    elif not inbox.decided:
        accused = incident.labels if incident and incident.unlearned else ()
        finding = inbox.learner.audit(model, _references(inbox, newest), accused)
        if finding.verdict == "clean" and _spoils_the_end(inbox, model):
            finding = Finding(verdict="ruined", reason="the last round made the model worse")
        if finding.triggers:
            yield Write(finding_name(history.height), finding.to_bytes())
        if finding.verdict != "clean":
            yield Log(f"audit: {finding.verdict}: {finding.reason}", logging.WARNING)
        audit = pb.Audit(
            model=model.digest,
            verdict=finding.vote,
            labels=finding.labels[:MAX_LISTED_LABELS],
            unexamined=finding.unexamined[:MAX_LISTED_LABELS],
        )
        yield from inbox.sign_and_send("audit", audit)


def _spoils_the_end(inbox: StepInbox, model: Checkpoint) -> bool:
    """Whether the last round raised an alarm and the loss too. No later round can mend that."""
    history, charter = inbox.history, inbox.history.charter
    last = history.round >= charter.run.rounds and history.step is Step.AUDIT
    if not (
        last and history.incident and history.model.round and charter.defence.profile == "default"
    ):
        return False
    before = inbox.learner.quality(inbox.store.model(history.model.digest))
    return inbox.learner.quality(model).loss > LAST_LOSS_RISE * before.loss


def _remedy(inbox: StepInbox) -> Script:
    history, store = inbox.history, inbox.store
    yield from inbox.until_held(*history.needed)
    if inbox.decided:
        return
    height = history.open_incident.audits[0]
    finding = store.finding(height)
    if finding and not finding.curve:
        curve = inbox.learner.splices(store.model(history.subject), _references(inbox), finding)
        finding = finding.model_copy(update={"curve": tuple(curve)})
        yield Write(finding_name(height), finding.to_bytes())
    points = finding.curve if finding else ()
    accepted = [pb.Splice(base=point.base, cut=point.cut) for point in points if point.accepted]
    best = max((point.accuracy for point in points if point.accepted), default=0)
    costly = any(point.accuracy > best + COSTLY_DROP for point in points)
    yield from inbox.sign_and_send(
        "cuts", pb.Cuts(accepted=accepted[:MAX_LISTED_SPLICES], costly=costly)
    )
