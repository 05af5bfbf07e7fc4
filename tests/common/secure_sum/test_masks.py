"""A coordinator and one ally, who holds the group secret, try to read a single update."""

import itertools

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.client.protocol.store import ClientStore
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.protocol.effects import apply_effects
from fedwarden.common.secure_sum import chunks, quantisation
from fedwarden.common.secure_sum.adder import add_all, split
from fedwarden.common.secure_sum.channel import Channel, group_cipher
from fedwarden.common.secure_sum.masks import agree
from fedwarden.lab.local.federation import Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import LAYERS, federate

CURVE_PRIME = 2**255 - 19
ALLY, HONEST = "j", "abcdefghi"


def equivalent(key):
    """Another X25519 key with the same shared secrets: the point plus one of order two."""
    return pow(int.from_bytes(key, "little"), -1, CURVE_PRIME).to_bytes(32, "little")


class Intercepted(Federation):
    """Keeps the ready messages from the real coordinator, so that a test can take its place."""

    def __init__(self, *arguments):
        self.ready = {}
        super().__init__(*arguments)

    def send_up(self, name, message):
        if pb.Statement.FromString(message.statement.body).HasField("ready"):
            self.ready[name] = message.statement
        else:
            super().send_up(name, message)

    def tell(self, name, **kind):
        """Hand a client one message, and return the last that it sends in answer."""
        client = self.clients[name]
        message = wire.Down(parent=client.history.head, **kind)
        effects = itertools.chain(client.receive(message), client.advance())
        return list(apply_effects(effects, self.stores[name]))[-1].message


@pytest.mark.parametrize("order", ["names", "keys"])
def test_an_ally_who_announces_an_equivalent_of_a_members_key_cancels_no_mask(kits, order):
    federation = federate(kits(HONEST + ALLY), {"size": 5000}, kind=Intercepted)
    federation.run(lambda: len(federation.ready) == len(federation.kits))
    history, ready = federation.history, federation.ready
    keys = {name: pb.Statement.FromString(ready[name].body).ready.mask_key for name in HONEST}
    # If this order gives the masks their signs, the victim adds one and subtracts the other.
    rank = {n: (n, ALLY) if order == "names" else (keys[n], equivalent(keys[n])) for n in HONEST}
    victim, other = next(
        (victim, other)
        for victim, other in itertools.permutations(HONEST, 2)
        if min(rank[other]) < rank[victim][0] < max(rank[other])
    )
    anyone = X25519PrivateKey.generate()
    assert agree(anyone, keys[other]) == agree(anyone, equivalent(keys[other]))
    lie = pb.Ready(mask_key=equivalent(keys[other]), samples=100)
    forged = statements.sign(federation.kits[ALLY].identity(), history, ready=lie)
    shown = [ready[victim], ready[other], forged]
    federation.tell(victim, cohort=wire.Cohort(ready=shown))

    cohort = Cohort(statements.verify_all(shown, history), history)
    secret = ClientStore(federation.stores[ALLY].blobs, history).secret
    channel = Channel(secret, cohort.digest + b"scale", cohort.members, LAYERS * chunks.BINS)
    marks = quantisation.marks(np.full(LAYERS, 0.06, np.float32))
    histogram = add_all(split(*channel.upload(name, marks, None)) for name in cohort.members)
    upload = federation.tell(victim, sum=wire.Piece(sum=wire.SCALE, data=histogram)).upload

    assert upload.sum == wire.UPDATE
    opened = group_cipher(secret).decrypt(add_all([split(upload.data)]))
    update = federation.learners[victim].update(1)
    read = chunks.unpack(opened[: chunks.SLOTS])[: len(update)]
    assert abs(np.corrcoef(read, update)[0, 1]) < 0.05
