"""Ways for a member to depart from the protocol, for tests of what that gains it."""

from fedwarden.client.protocol.attempt import Attempt
from fedwarden.common.ledger import statements
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from support.scripted import said

CURVE_PRIME = 2**255 - 19


def equivalent_key(key):
    """Another X25519 key with the same shared secrets: the point plus one of order two."""
    return pow(int.from_bytes(key, "little"), -1, CURVE_PRIME).to_bytes(32, "little")


def uploading(monkeypatch, change):
    """Have each client upload `change(attempt, values)` in place of its quantised update."""
    honest = Attempt.quantised
    monkeypatch.setattr(Attempt, "quantised", lambda attempt: change(attempt, honest(attempt)))


def saying(names, kind, change):
    """A kind of federation in which these members' statements first pass through `change`.

    It is called with the federation and the statement, and may return False to withhold it.
    """

    class Lying(Federation):
        def send_up(self, name, message):
            if name in names and (says := said(message)).HasField(kind):
                if change(self, says) is False:
                    return
                client, content = self.clients[name], {kind: getattr(says, kind)}
                signed = statements.sign(
                    client.identity, client.history, samples=says.samples, **content
                )
                message = wire.Up(parent=message.parent, statement=signed)
            super().send_up(name, message)

    return Lying
