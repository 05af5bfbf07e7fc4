"""The client's state machine: messages in, effects out, with no I/O and no clock.

It trusts nothing that the coordinator sends. The ledger says which step is next, and everything
that it signs is stored first, so a restart replays the step without signing anything new.
"""

import hashlib
import logging
from collections.abc import Mapping

from fedwarden.client.protocol import measuring, steps
from fedwarden.client.protocol.catch_up import CatchUp
from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.client.protocol.interfaces import Learner
from fedwarden.client.protocol.store import ClientStore, matches_name, model_name
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import decisions, metrics, wording
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.statements import parse
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.identity import Identity
from fedwarden.common.protocol.effects import Append, Delete, Effects, Log, SendUp
from fedwarden.common.protocol.transport import PROTOCOL
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb


class Client:
    """One member. Call `receive` for every message that has arrived, and then `advance`.

    Training happens only in `advance`, so a client that has fallen behind skips the steps that
    are already over.

    Attributes:
        dismissed: The run is over, and nobody needs this client any more.
    """

    def __init__(
        self, identity: Identity, chain: Chain, blobs: Mapping[str, bytes], learner: Learner
    ) -> None:
        self.identity, self.chain, self.history = identity, chain, chain.history
        self.dismissed = False
        self._learner, self._store = learner, ClientStore(blobs, chain.history)
        self._catch_up = CatchUp(identity, self.history, self._store)
        self._begin_step()

    @property
    def complete(self) -> bool:
        """The run has ended, and this client holds its last model."""
        return self.history.ended and not self._catch_up.missing

    @property
    def convicted(self) -> bool:
        return self.history.members.is_convicted(self.identity.name)

    def recover(self) -> Effects:
        """Drop stored models and secrets that are damaged, so that they are fetched again."""
        blobs = self._store.blobs
        for name in self._store.shared:
            if name in blobs and not matches_name(name, blobs[name]):
                yield Log(f"state/vault/{name} is damaged; fetching it again", logging.WARNING)
                yield Delete(name)

    def connect(self) -> Effects:
        """Open a session. The coordinator answers with all that this client has missed."""
        self._catch_up = CatchUp(self.identity, self.history, self._store)
        self._begin_step()
        hello = wire.Hello(
            charter=self.chain.heads[0], height=self.history.height, protocol=PROTOCOL
        )
        yield SendUp(wire.Up(parent=self.history.head, hello=hello))

    def receive(self, message: wire.Down) -> Effects:
        """Take in one message. A bad one is logged and changes nothing."""
        try:
            yield from self._receive(message)
        except PeerError as error:
            yield Log(f"refused a message from the coordinator: {error}", logging.ERROR)

    def advance(self) -> Effects:
        """Do all the work that the messages so far allow."""
        if (self._inbox.opened or self.history.ended) and not self.convicted:
            yield from self._catch_up.ask()
        yield from self._run_script()

    def _begin_step(self) -> None:
        self._inbox = StepInbox(self.identity, self.history, self._store, self._learner)
        self._script = steps.run(self._inbox)

    def _run_script(self) -> Effects:
        for effect in self._script:
            if effect is None:
                return
            yield effect

    def _receive(self, message: wire.Down) -> Effects:
        current = message.parent == self.history.head
        self._inbox.opened |= current
        match message.WhichOneof("kind"):
            case "certificate":
                yield from self._certificate(message.certificate)
            case "want":
                yield from self._catch_up.serve(message.want)
            case "parcel":
                yield from self._catch_up.receive(message.parcel)
            case "leave":
                self.dismissed = self.history.ended
            case "open" | "waiting":
                pass
            case "proposal" if current:
                yield from self._endorse(message.proposal)
            case _ if current or self._under_inspection(message):
                self._inbox.put(message)

    def _under_inspection(self, message: wire.Down) -> bool:
        """Whether it is a piece of an upload that was made one step before this inspection."""
        sums = self.history.sums
        return bool(
            sums.inspection and message.HasField("piece") and message.parent == sums.open.digest
        )

    def _endorse(self, proposal: bytes) -> Effects:
        # This client need not have done the step itself: any majority has an honest report in it.
        decisions.check(self.history, proposal)
        digest = hashlib.sha256(proposal).digest()
        yield from self._inbox.commit("proposal", digest)
        self._inbox.decided = True
        if self.identity.name in self.history.members.active:
            figures = measuring.figures(self._inbox, parse(pb.Entry, proposal))
            endorsement = pb.Endorsement(entry=digest, figures=figures)
            yield from self._inbox.sign_and_send("endorsement", endorsement)

    def _certificate(self, certificate: pb.Certificate) -> Effects:
        history, height = self.history, parse(pb.Entry, certificate.entry).height
        if height < history.height:
            self.chain.check_old(certificate, height)
            return
        self.chain.check_next(certificate)
        # Whatever has arrived may still yield the step's model, which saves fetching it.
        self._inbox.decided = True
        yield from self._run_script()
        step = history.purpose
        entry = self.chain.append(certificate)
        yield Append(height, self.chain.certificates[-1])
        pooled = metrics.pooled(entry, certificate.endorsements)
        yield from (Log(*line) for line in wording.log_lines(entry, step, history, pooled))
        if step is Step.ROUND and entry.HasField("round"):
            yield from measuring.compare(self._store.blobs, history.round, pooled)
        if (
            entry.HasField("start")
            and self._inbox.opened
            and model_name(entry.start.model) not in self._store.blobs
        ):
            yield Log(
                "the majority's starting model is not this client's; fetching it", logging.WARNING
            )
        yield from self._store.prune()
        self._begin_step()
