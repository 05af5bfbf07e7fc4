"""A federation whose coordinator a test can play."""

from fedwarden.client.protocol.store import ClientStore
from fedwarden.common.ledger import statements
from fedwarden.common.protocol.effects import apply_effects
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import said


class Watched(Federation):
    """Records what each client sends, and holds back the statements of the kinds in `withheld`."""

    withheld = ()

    def __init__(self, *arguments):
        self.statements, self.pieces = {}, []
        super().__init__(*arguments)

    def send_up(self, name, message):
        kind = said(message).WhichOneof("kind")
        self.statements[name, kind] = message.statement
        if message.HasField("piece"):
            self.pieces.append((name, message.piece))
        if kind not in self.withheld:
            super().send_up(name, message)

    def gather(self, kind, names):
        """Run until these members have signed this kind, which the real coordinator never sees."""
        self.withheld = (kind,)
        self.run(lambda: all((name, kind) in self.statements for name in names))
        return statements.verify_all([self.statements[name, kind] for name in names], self.history)

    def sign(self, name, **kind):
        signed = statements.sign(self.kits[name].identity(), self.history, **kind)
        return statements.verify(signed, self.history)

    def endorsements(self, entry, names):
        """What these real clients sign when they are shown `entry`."""
        proposal = wire.Down(parent=self.history.head, proposal=entry.SerializeToString())
        answers = (apply_effects(self.clients[n].receive(proposal), self.stores[n]) for n in names)
        return [effect.message.statement for answer in answers for effect in answer]

    def impose(self, entry):
        """Have everyone certify an entry of the coordinator's own choosing."""
        endorsed = self.endorsements(entry, self.clients)
        certificate = pb.Certificate(entry=entry.SerializeToString(), endorsements=endorsed)
        self.stores[COORDINATOR].ledger.append(certificate.SerializeToString())
        self.withheld, self.statements = (), {}
        self.restart_coordinator()

    def secret(self, name="a"):
        return ClientStore(self.stores[name].blobs, self.clients[name].history).secret
