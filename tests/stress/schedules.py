"""Seeded schedules of faults against the real protocol machines: `make schedules`.

A storm drops, delays, repeats and reorders messages, crashes parties between any two effects, and
lets deadlines pass. A minority lies throughout. Then the network heals: for everyone or, where
the charter skips absences, for a majority. The command also runs those of `adversary.py`.
Signatures, masks and checksums are real; for speed, the BFV layer under them is transparent.
"""

import hashlib
import random
import sys
import tempfile
from collections import Counter, defaultdict, deque
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedwarden.client.protocol.store import ClientStore
from fedwarden.common.errors import FedwardenError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from fedwarden.server.protocol.machine import Disconnected, Received
from stress import adversary
from stress.checks import ViolationError, quick, require
from support.kits import make_kits
from support.scripted import Scripted, backdoored

CALM_STEPS = 5000


class _CrashError(Exception):
    pass


class Storm(Federation):
    def __init__(self, kits, rng):
        self.rng, self.stormy, self.faults = rng, False, Counter()
        bad = rng.sample(sorted(kits), rng.randint(0, (len(kits) - 1) // 2))
        self.waits = kits["a"].charter.run.waits
        # These never come back.
        self.lost = [] if self.waits else bad[: rng.randint(0, min(len(bad), len(kits) - 3))]
        self.liars = bad[len(self.lost) :]
        self.honest = [name for name in kits if name not in bad]
        self.links, self.signed, self.endorsers, self.steps = {}, {}, defaultdict(set), {}
        storm = self

        class Witness(Scripted):
            def scan(self, before, after):
                storm.steps[after.digest] = before, after
                return super().scan(before, after)

        attacks = {name: {rng.randint(1, 3)} for name in self.liars[:1]}
        super().__init__(kits, {n: Witness(n, attacks=attacks.get(n, set())) for n in kits})

    def happens(self, fault, chance):
        happened = self.stormy and self.rng.random() < chance * self.intensity
        self.faults[fault] += happened
        return happened

    def perform(self, party, effects):
        def interrupted():
            for effect in effects:
                if self.happens("crash", 0.01):
                    raise _CrashError(party)
                yield effect

        super().perform(party, interrupted())

    def connect(self, name):
        self.links[name] = deque()
        super().connect(name)

    def hang_up(self, name):
        self.up.append(Disconnected(name))
        self.cut_off.add(name)

    def transmit(self, queue, message):
        if self.happens("drop", 0.01):
            return
        for _ in range(1 + self.happens("repeat", 0.05)):
            early = len(queue) and self.happens("reorder", 0.05)
            queue.insert(self.rng.randrange(len(queue)) if early else len(queue), message)

    def send_down(self, name, message):
        self.transmit(self.down[name], message)

    def send_up(self, name, message):
        for sent in self.lies(name, message) if name in self.liars else [message]:
            says = pb.Statement.FromString(sent.statement.body)
            if kind := says.WhichOneof("kind"):
                first = self.signed.setdefault((name, says.parent, kind), says)
                require(name in self.liars or first == says, "no honest client signs twice")
            if kind == "endorsement":
                self.endorsers[says.parent, says.endorsement.entry].add(name)
            self.transmit(self.links[name], sent)

    def lies(self, name, message):
        says, rng = pb.Statement.FromString(message.statement.body), self.rng
        kind = says.WhichOneof("kind")
        if message.piece.vector == wire.UPDATE and self.happens("junk", 0.1):
            message.piece.data = rng.randbytes(6) + message.piece.data[6:]
        # A liar can stall a run that waits, by name. Once the storm is over it only votes falsely.
        stalling = self.stormy or not self.waits
        kinds = ("opened", "start", "kept", "endorsement") if stalling else ()
        if kind not in ("scan", "audit", "cuts", *kinds):
            return [message]
        content = getattr(says, kind)
        if kind in ("scan", "audit"):
            content.verdict = rng.choice([pb.CLEAN] * 3 + [pb.ALARM, pb.BACKDOOR, pb.RUINED])
        # Liars agree on the same false digest.
        for field in ("model", "commitment", "entry"):
            if hasattr(content, field) and rng.random() < 0.4:
                setattr(content, field, hashlib.sha256(says.parent).digest())
        if kind == "cuts":
            content.accepted.extend(pb.Splice(base=base, cut=2) for base in range(3))
        if kind == "kept":
            content.members[:] = "abc"
        client = self.clients[name]
        signed = statements.sign(
            client.identity, client.history, samples=says.samples, **{kind: content}
        )
        lie = wire.Up(parent=message.parent, statement=signed)
        self.faults["lie"] += 1
        return rng.choice([[lie], [lie], [lie, message], [message, lie], [] if stalling else [lie]])

    def step(self):
        rng = self.rng
        # Whoever is not chosen is delayed.
        uplinks = [name for name in self.clients if self.links[name]]
        inboxes = [name for name in self.clients if self.down[name]]
        if self.cut_off:
            self.connect(self.cut_off.pop())
        elif self.up:
            self.perform(COORDINATOR, self.coordinator.handle(self.up.popleft(), self.now))
        elif self.happens("reconnection", 0.02):
            self.hang_up(rng.choice(sorted(self.clients)))
        elif not uplinks + inboxes or self.happens("timer", 0.03):
            if self.stormy and self.coordinator.waiting and self.coordinator.waiting.paused:
                self.cut_off.update(self.clients)  # Keepalives find the links that lost a message.
            else:
                require(self.coordinator.wake_at < float("inf"), "every wait has a deadline")
                self.pass_time(self.coordinator.wake_at)
        elif (choice := rng.randrange(len(uplinks + inboxes))) < len(uplinks):
            self.up.append(Received(uplinks[choice], self.links[uplinks[choice]].popleft()))
        else:
            name = inboxes[choice - len(uplinks)]
            for _ in range(rng.randint(1, len(self.down[name]))):
                self.perform(name, self.clients[name].receive(self.down[name].popleft()))
            self.perform(name, self.clients[name].advance())

    def weather(self):
        """Run the storm and the calm, and return whether the run finished or halted."""
        self.cut_off, self.intensity, self.stormy = _Sorted(), self.rng.choice([0.3, 1, 2]), True
        self.pass_time(0)
        for _ in range(self.rng.randrange(400)):
            if self.history.ended:
                break
            try:
                self.step()
            except _CrashError as crash:
                self.stormy, (party,) = False, crash.args
                self.restart_coordinator() if party == COORDINATOR else self.start(party)
                self.stormy = True
        self.stormy, calm_from = False, self.history.height
        # A restart makes the coordinator forget the false statements, as the liars take them back.
        self.restart_coordinator() if self.waits or self.rng.random() < 0.2 else None
        for name in self.lost:
            self.stop(name)
        self.cut_off = _Sorted(self.clients)
        for _ in range(CALM_STEPS):
            if self.coordinator.done:
                break
            self.step()
        require(self.coordinator.done, "the run ends once a majority and a cohort are reachable")
        self.check(calm_from)
        return self.history.step.value

    def check(self, calm_from):
        history, quorum = self.history, len(self.kits) // 2 + 1
        require(not history.members.convicted, "junk in a packed sum alone convicts nobody")
        certifiable = Counter(
            at for (at, _), names in self.endorsers.items() if len(names) >= quorum
        )
        require(max(certifiable.values()) == 1, "no two entries can be certified at one height")
        for name in self.honest:
            heads = self._chain(name).heads
            require(heads == self.coordinator.chain.heads, "every honest client has the ledger")
            require(self.clients[name].complete, "every honest client gets the final model")
        replay = self.coordinator.chain.origin()
        for serialised in self.coordinator.chain.certificates:
            step, subject = replay.purpose, replay.start and replay.subject
            entry = replay.apply(pb.Certificate.FromString(serialised).entry)
            if step is Step.ROUND and entry.HasField("round"):
                require(entry.round.model in self.steps, "only a computed model is certified")
                before, after = self.steps[entry.round.model]
                kept = [n for n in entry.round.cohort if n not in entry.round.left_out]
                mean = np.mean([self.learners[n].update(replay.round) for n in kept], axis=0)
                once = np.allclose(after.values - before.values, mean, atol=1e-3)
                require(once and before.digest == subject, "each round is applied exactly once")
        if history.step is Step.FINISHED:
            store = ClientStore(self.stores[self.honest[0]].blobs, history)
            require(not backdoored(store.model(history.model.digest)), "no backdoor is released")
        else:  # The storm, or the attacker, may have cost every round. The calm may not.
            undecided = [
                i for i in history.incidents if i.outcome == "rolled_back" and not i.labels
            ]
            stormy = all(i.entries[-1] <= calm_from for i in undecided)
            require(history.start and undecided and stormy, "only the storm's damage halts a run")


class _Sorted(set):
    """Pops in an order that does not depend on the process's hash seed."""

    def pop(self):
        self.remove(first := min(self))
        return first


@lru_cache
def _kits(folder, members, screened, absences):
    settings = {
        "run": {"rounds": 3, "max_failures": 1000, "absences": absences},
        "screening": {"rule": "alignins" if screened else "off", "budget": 0.5},
        "deadlines": {"pause": 1e9},
    }
    return make_kits(folder / f"{members}-{screened}-{absences}", "abcde"[:members], **settings)


def run(seeds, folder):
    """Returns counts of the endings and of the faults. A broken promise raises."""
    totals = Counter()
    with quick():
        for seed in seeds:
            rng = random.Random(seed)
            kind = rng.choice([3, 3, 4, 5]), rng.random() < 0.2, rng.choice(["wait", "skip"])
            storm = Storm(_kits(folder, *kind), rng)
            try:
                totals[storm.weather()] += 1
            except (ViolationError, FedwardenError) as error:
                raise ViolationError(f"schedule {seed} broke: {error}") from error
            totals += storm.faults + Counter(incident=len(storm.history.incidents))
    return totals


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind in ("adversary", adversary.run), ("storm", run):
            print(name, dict(kind(range(*map(int, sys.argv[1:])), Path(scratch))), flush=True)
