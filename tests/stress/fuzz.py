"""Mutation fuzzing of every parser that sees another party's bytes: `make fuzz`.

Inputs are mutants of a real run's messages and files, by byte and by protobuf field. Mutated
statements are signed again with a member's key, so that they get past the signature check.
Anything but a `FedwardenError` is a crash, and so is going over the memory cap.
"""

import copy
import logging
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

from google.protobuf.message import DecodeError

from fedwarden.client.protocol.store import matches_name
from fedwarden.common.config import documents
from fedwarden.common.config.charter import Charter
from fedwarden.common.errors import FedwardenError
from fedwarden.common.ledger import decisions, statements, summary
from fedwarden.common.membership import joining
from fedwarden.common.membership.bulletin import Bulletin
from fedwarden.common.secure_sum.adder import Adder
from fedwarden.common.secure_sum.channel import Channel
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Received
from support.kits import make_kits
from support.scripted import learners

MEMORY_CAP = 1 << 30
TOKENS = [
    b"\xff" * 8,
    b"\0" * 8,
    b"[" * 2000,
    b"9" * 5000,
    b"nan",
    b"-1",
    b"[[a]]\n",
    b'"',
    b"\xe9",
]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, length = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 8, 64, len(data)])
        source = rng.randrange(len(data) + 1)
        patches = [rng.randbytes(min(length, 64)), b"", rng.choice(TOKENS), data[source:][:length]]
        data[at : at + length] = rng.choice(patches)
    return bytes(data)


def mutate_fields(message, rng):
    """Change one field, at any depth, in place."""
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present * 3 + list(message.DESCRIPTOR.fields) or [None])
    if not field:
        return
    value = getattr(message, field.name)
    if field.is_repeated and len(value) and rng.random() < 0.5:
        value.extend(list(value)[:1]) if rng.random() < 0.5 else value.pop()
    elif field.message_type:
        inner = (rng.choice(value) if len(value) else value.add()) if field.is_repeated else value
        inner.SetInParent()
        mutate_fields(inner, rng)
    else:
        new = {
            field.TYPE_BYTES: lambda: mutate_bytes(b"" if field.is_repeated else value, rng),
            field.TYPE_STRING: lambda: rng.choice(["", "a", "b", "../x", "\0", "é" * 300]),
            field.TYPE_DOUBLE: lambda: rng.choice([0, -1, 1e300, float("nan")]),
            field.TYPE_BOOL: lambda: rng.random() < 0.5,
        }.get(field.type, lambda: rng.choice([0, 1, 2, 3, 7, 2**31 - 1]))()
        value.append(new) if field.is_repeated else setattr(message, field.name, new)


def mutant(message, rng):
    if rng.random() < 0.25:
        return type(message).FromString(mutate_bytes(message.SerializeToString(), rng))
    message = copy.deepcopy(message)
    for _ in range(rng.choice([1, 1, 3])):
        mutate_fields(message, rng)
    return message


class Fuzzer:
    def __init__(self, folder, rng):
        self.rng, self.folder = rng, folder
        screening = {"rule": "alignins", "when": "after_backdoor", "budget": 0.5}
        self.kits = make_kits(folder / "kits", "abc", screening=screening)
        self.identities = {name: kit.identity() for name, kit in self.kits.items()}
        joining.request(folder / "site", "d")
        self.federation = self.new_federation()
        self.federation.run()
        self.chain = self.federation.coordinator.chain
        self.histories, history = [], self.chain.origin()
        for serialised in self.chain.certificates:
            self.histories.append(copy.deepcopy(history))
            history.apply(pb.Certificate.FromString(serialised).entry)
        self.channel = Channel(bytes(32), b"", ["a"], 10)
        (self.upload,) = self.channel.upload("a", self.channel.total * 0, Masks([]))
        self.sum = Adder(["a"], 10).add("a", 0, self.upload)
        self.victim = None

    def new_federation(self):
        return Federation(self.kits, learners(self.kits, c={"attacks": {2}}))

    def chunk(self):
        if self.rng.random() < 0.5:
            Adder(["a"], 10).add(
                "a", self.rng.choice([0, 0, 0, 2**32 - 1]), mutate_bytes(self.upload, self.rng)
            )
        else:
            self.channel.read(0, mutate_bytes(self.sum, self.rng))

    def entry(self):
        height = self.rng.randrange(len(self.histories))
        certificate = pb.Certificate.FromString(self.chain.certificates[height])
        return self.histories[height], certificate, pb.Entry.FromString(certificate.entry)

    def signed_mutant(self, signed):
        says = pb.Statement.FromString(signed.body)
        key = self.identities[says.signer].signing_key
        body = mutant(says, self.rng).SerializeToString()
        return pb.Signed(body=body, signature=key.sign(statements._DOMAIN + body))

    def report(self):
        history, _, entry = self.entry()
        victim = self.rng.choice(entry.evidence)
        victim.CopyFrom(self.signed_mutant(victim))
        if decision := decisions.justify(history, statements.verify_all(entry.evidence, history)):
            after = copy.deepcopy(history, {id(history.charter): history.charter})
            certificate = pb.Certificate(entry=decision.entry.SerializeToString())
            summary.replay(after, [certificate.SerializeToString()])
            summary.status(after)

    def ledger(self):
        history, certificate, entry = self.entry()
        if self.rng.random() < 0.8:
            decisions.check(history, mutant(entry, self.rng).SerializeToString())
        else:
            self.kits["a"].chain([mutant(certificate, self.rng).SerializeToString()])

    def charter(self):
        source, read = self.rng.choice(
            [("kits/federation.toml", lambda path: documents.read(path, Charter))] * 3
            + [("kits/bulletin.toml", Bulletin.read)]
            + [("site/request.toml", lambda path: documents.read(path, joining.Request))]
        )
        (path := self.folder / "mutant").write_bytes(
            mutate_bytes((self.folder / source).read_bytes(), self.rng)
        )
        read(path)

    def checkpoint(self):
        name, content = next(
            i for i in self.federation.stores["a"].blobs.items() if "model" in i[0]
        )
        matches_name(name, mutate_bytes(content, self.rng))

    def message(self):
        """Slip a mutant of the next message into a federation that is running."""
        if not self.victim or self.victim.coordinator.done:
            self.victim = self.new_federation()
        federation, self.victim = self.victim, None  # One that raises is not used again.
        if self.rng.random() < 0.3 or not (federation.up or any(federation.down.values())):
            federation.step()
        self.victim = federation
        if federation.up and isinstance(event := federation.up[0], Received):
            message = mutant(event.message, self.rng)
            if event.message.HasField("statement") and self.rng.random() < 0.5:
                message.statement.CopyFrom(self.signed_mutant(event.message.statement))
            event = Received(event.member, message)
            federation.perform(COORDINATOR, federation.coordinator.handle(event, federation.now))
        elif name := next((name for name, inbox in federation.down.items() if inbox), None):
            message, client = mutant(federation.down[name][0], self.rng), federation.clients[name]
            federation.perform(name, client.receive(message))
            federation.perform(name, client.advance())


def run(count, seed=0):
    """Returns how many inputs of each kind were accepted and refused."""
    tally, rng = Counter(), random.Random(seed)
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = Fuzzer(Path(folder), rng)
        while tally.total() < count:
            kind = rng.choice(["chunk", "report", "ledger", "charter", "checkpoint", "message"])
            try:
                getattr(fuzzer, kind)()
                tally[kind, "handled"] += 1
            except FedwardenError:
                tally[kind, "refused"] += 1
            except DecodeError:
                pass  # The mutant is no protobuf message, so it never reached our code.
    return tally


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    for (kind, outcome), number in sorted(run(*map(int, sys.argv[1:])).items()):
        print(f"{kind}: {number} {outcome}")
    print(f"no crash; peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")
