"""A client's way through the phases of one step, and its handlers for those outside a sum."""

import logging
import secrets
from functools import partial

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol import declaring, screening
from fedwarden.client.protocol.inbox import AbandonedError, Handler, Script, StepInbox
from fedwarden.client.protocol.inspecting import Inspecting
from fedwarden.client.protocol.interfaces import Reference
from fedwarden.client.protocol.store import commitment, finding_name, local_name, secret_name
from fedwarden.client.protocol.summing import Summing
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.steps import Step
from fedwarden.common.limits import MAX_LISTED_LABELS, MAX_LISTED_SPLICES, MAX_REASON_LENGTH
from fedwarden.common.membership.identity import seal
from fedwarden.common.protocol import phases
from fedwarden.common.protocol.effects import Log, Write
from fedwarden.common.protocol.phases import Phase
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

SECRET_BYTES = 32
COSTLY_DROP = 0.03  # A splice that loses this much accuracy is worth trying to unlearn instead.
LAST_LOSS_RISE = 1.1  # An alarming last round is dropped if it multiplies the loss by this.


def run(inbox: StepInbox) -> Script[None]:
    """This client's part in the next step. It can be started again from the top."""
    yield from inbox.until(lambda: inbox.opened)
    if inbox.identity.name not in inbox.history.members.active:
        return
    if not inbox.decided:
        inbox.learner.follow(inbox.history.charter, inbox.history.height)
    handlers: dict[Phase, Handler] = {
        phases.DEAL: partial(_deal, inbox),
        phases.KEY: partial(_open_deal, inbox),
        phases.START: partial(_start, inbox),
        phases.AUDIT: partial(_audit, inbox),
        phases.REMEDY: partial(_remedy, inbox),
        phases.CONFIRM: partial(_audit, inbox),
        phases.TRAIN: partial(declaring.train, inbox),
        phases.TRAIN_AND_SHOW: partial(declaring.train, inbox),
        phases.SCREEN: partial(screening.vote, inbox),
        **Summing(inbox).handlers,
        **Inspecting(inbox).handlers,
    }
    for phase in phases.plan(inbox.history):
        try:
            yield from handlers[phase]()
        except (PeerError, AbandonedError) as error:
            refusal = "refused the coordinator's message: " if isinstance(error, PeerError) else ""
            reason = f"in the {phase.name} phase: {refusal}{error}"
            yield Log(f"abandoned the {inbox.history.step.value} step {reason}", logging.ERROR)
            yield from inbox.send(abandon=wire.Abandon(reason=reason[:MAX_REASON_LENGTH]))
            return


def _deal_purpose(inbox: StepInbox) -> bytes:
    return b"fedwarden group secret" + inbox.history.head


def _deal(inbox: StepInbox) -> Script[None]:
    if inbox.identity.name == inbox.history.dealer and not inbox.decided:
        secret, members = secrets.token_bytes(SECRET_BYTES), inbox.history.charter.members
        purpose, active = _deal_purpose(inbox), inbox.history.members.active
        copies = [seal(secret, m, purpose) if m.name in active else b"" for m in members]
        deal = pb.Deal(commitment=commitment(secret), copies=copies)
        yield from inbox.sign_and_send("deal", deal)


def _open_deal(inbox: StepInbox) -> Script[None]:
    history, identity = inbox.history, inbox.identity
    # Unsigned, a deal could be the coordinator's own.
    (dealt,) = yield from inbox.bundle("deal", [history.dealer])
    copy_for = dict(zip(history.charter.roster, dealt.says.deal.copies, strict=False))
    try:
        secret = identity.unseal(copy_for.get(identity.name, b""), _deal_purpose(inbox))
        if len(secret) != SECRET_BYTES or commitment(secret) != dealt.says.deal.commitment:
            raise PeerError("it is not the secret that was announced")
    except PeerError as error:
        yield Log(f"{history.dealer} dealt a bad copy of the group secret: {error}", logging.ERROR)
        yield from inbox.sign_and_send("opened", pb.Opened())
        return
    yield Write(secret_name(commitment(secret)), secret)
    yield from inbox.sign_and_send("opened", pb.Opened(commitment=commitment(secret)))


def _start(inbox: StepInbox) -> Script[None]:
    model = inbox.learner.starting_model(reseed=inbox.history.attempt > 0)
    yield from inbox.store.write_model(model)
    if model.local:
        yield Write(local_name(0), model.local)
    layout = model.layout
    start = pb.Start(
        model=model.digest,
        layout=layout.digest,
        values=len(model.values),
        tensors=len(layout.sizes),
        layers=layout.layers,
        task=inbox.learner.description,
    )
    yield from inbox.sign_and_send("start", start, samples=inbox.learner.samples)


def _references(inbox: StepInbox, newest: int | None = None) -> list[Reference]:
    return [
        Reference(earlier.round, inbox.store.model(earlier.digest), earlier.audited)
        for earlier in inbox.history.references
        if newest is None or earlier.round <= newest
    ]


def _audit(inbox: StepInbox) -> Script[None]:
    history, store = inbox.history, inbox.store
    yield from inbox.until_held(*history.needed)
    model, incident, newest = store.model(history.subject), history.incident, None
    if incident and incident.unlearned:
        model = store.model(incident.unlearned)
    elif incident and incident.splice:
        # Later models may hold the backdoor too, and its trigger would then look natural.
        newest = incident.splice.base
        model = model.splice(_references(inbox, newest)[0].model, incident.splice.cut)
        yield from store.write_model(model)
    if inbox.has_signed("audit"):
        yield from inbox.send_again("audit")
    elif not inbox.decided:
        accused = incident.labels if incident and incident.unlearned else ()
        finding = inbox.learner.audit(model, _references(inbox, newest), accused)
        if finding.verdict == "clean" and _worsens_last_round(inbox, model):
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


def _worsens_last_round(inbox: StepInbox, model: Checkpoint) -> bool:
    """Whether the last round raised an alarm and the loss too. No later round can mend that."""
    history = inbox.history
    after_last_alarm = history.all_rounds_done and history.step is Step.AUDIT and history.incident
    policy = history.charter.defence.policy
    if not (policy.drops_worse_last_round and after_last_alarm and history.model.round):
        return False
    before = inbox.learner.quality(inbox.store.model(history.model.digest))
    return inbox.learner.quality(model).loss > LAST_LOSS_RISE * before.loss


def _remedy(inbox: StepInbox) -> Script[None]:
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
    cuts = pb.Cuts(accepted=accepted[:MAX_LISTED_SPLICES], costly=costly)
    yield from inbox.sign_and_send("cuts", cuts)
