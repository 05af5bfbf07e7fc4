"""Seeded schedules in which one adversary plays the coordinator and up to c clients.

It holds all their secrets. It proposes entries of its own, to some members or to all, picks and
forges evidence, drops, replays and alters messages, steers its declarations, announces keys that
are equivalent to honest ones, uploads junk and lies in inspections. After each schedule the five
promises of docs/protocol.md are checked. For speed, the BFV layer is transparent.
"""

import contextlib
import hashlib
import random
from collections import Counter, defaultdict
from functools import lru_cache
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.store import update_name
from fedwarden.common.errors import HaltedError, PeerError, UnreachableError
from fedwarden.common.ledger import decisions, rules, statements
from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.ledger.history import Halt
from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb
from stress.checks import ViolationError, quick, require
from support.kits import make_kits
from support.lies import equivalent_key
from support.scripted import Scripted, said

MAX_MOVES = 4000
ALLY_LIES = "steer", "claim", "related keys", "junk", "inflate", "vote", "projection", "finding"
COORDINATOR_LIES = "usurp", "drop", "replay", "alter"
USURPING = {Step.SUM: 0.3, Step.AUDIT: 1}  # The steps at which it has most to gain.


class Knowledge:
    """Each honest upload as a linear form in the honest updates and the masks that stay hidden.

    The adversary can decrypt everything. It can work out an update if some combination of the
    uploads holds that update and nothing else.
    """

    def __init__(self, adversary):
        self.adversary, self.uploads = adversary, {}

    def note(self, attempt):
        cohort, name = attempt.cohort, attempt.name
        stored = self.adversary.stores[name].blobs[update_name(cohort.work)]
        # Screening gives up the protection against differences, so each sum counts alone.
        update = name, hashlib.sha256(stored).digest(), cohort.screened and cohort.digest
        factor = cohort.weights[name] * cohort.shrink(name)[PARAMETERS]
        pairs = zip(cohort.peers(name), attempt.masks.pairs, strict=True)
        masks = [
            (pair, peer, cohort.mask_key(peer, name), cohort.mask_key(name, peer))
            for peer, pair in pairs
        ]
        self.uploads[name, cohort.digest] = update, factor, masks

    def exposed(self):
        adversary, rows = self.adversary, []
        for (_, digest), (update, factor, masks) in self.uploads.items():
            row = Counter({update: factor})
            for pair, peer, peer_key, own_key in masks:
                holds_a_key = peer in adversary.allies and peer_key not in adversary.borrowed
                if not holds_a_key and not {peer_key, own_key} & adversary.disclosed:
                    row[pair.secret, digest] += pair.sign
            rows.append(row)
        unknowns = list({key: None for row in rows for key in row})
        if not unknowns:
            return []
        _, sizes, basis = np.linalg.svd([[row[key] for key in unknowns] for row in rows], False)
        in_the_span = np.square(basis[sizes > 1e-9]).sum(0) > 1 - 1e-9
        return [
            key[0]
            for key, found in zip(unknowns, in_the_span, strict=True)
            if found and len(key) == 3
        ]


class Adversary(Federation):
    def __init__(self, kits, rng):
        self.rng, self.moves, self.knowledge = rng, Counter(), Knowledge(self)
        self.allies = rng.sample(sorted(kits), rng.choice([1, (len(kits) - 1) // 2]))
        self.honest = [name for name in kits if name not in self.allies]
        self.lies = set(rng.sample(ALLY_LIES, 3)) | set(
            rng.sample(COORDINATOR_LIES, rng.choice([0, 2, 4]))
        )
        self.pool, self.held, self.sent_down = defaultdict(dict), [], []
        self.borrowed, self.disclosed, self.tampered, self.changes = set(), set(), set(), {}
        self.usurping, self.zeal = False, rng.choice([0.2, 0.5, 1])
        adversary = self

        class Site(Scripted):
            def scan(self, before, after):
                adversary.changes[after.digest] = after.values - before.values
                return super().scan(before, after)

        # One honest site is sometimes above the bound, where liars would like to swing its share.
        boosts = {self.honest[0]: rng.choice([1, 6])}
        attacks = {self.allies[0]: {rng.choice([0, 0, 2])}}
        sites = {n: Site(n, boost=boosts.get(n, 1), attacks=attacks.get(n, set())) for n in kits}
        super().__init__(kits, sites)

    def tries(self, lie, chance=1):
        tried = lie in self.lies and self.rng.random() < chance * self.zeal
        self.moves[lie] += tried
        return tried

    def sign(self, name, **kind):
        return statements.sign(self.clients[name].identity, self.history, **kind)

    def send_up(self, name, message):
        says = said(message)
        if name in self.allies:  # They speak last, having seen what the others said.
            self.held.append((name, message))
            return
        if kind := says.WhichOneof("kind"):
            self.pool[says.parent][name, kind] = message.statement
        if says.disclosure:
            key = X25519PrivateKey.from_private_bytes(says.disclosure)
            self.disclosed.add(key.public_key().public_bytes_raw())
        if not (kind and self.tries("drop", 0.01)):
            super().send_up(name, message)

    def send_down(self, name, message):
        chance = USURPING.get(self.history.step, 0.06)
        self.usurping |= message.HasField("proposal") and self.tries("usurp", chance)
        if message.piece.data and self.tries("alter", 0.05):
            spoiled = wire.Piece(vector=message.piece.vector, member=message.piece.member)
            spoiled.data = bytes(8) + message.piece.data[8:]
            message = wire.Down(parent=message.parent, piece=spoiled)
        if self.sent_down and self.tries("replay", 0.02):
            old = wire.Down.FromString(self.rng.choice(self.sent_down).SerializeToString())
            old.parent = message.parent
            super().send_down(name, old)
        self.sent_down.append(message)
        super().send_down(name, message)

    def step(self):
        if self.usurping:
            self.usurping = False
            self.usurp()
        elif self.held and not self.up and not any(self.down.values()):
            for name, message in self.held:
                if message.parent == self.history.head or not message.HasField("statement"):
                    super().send_up(name, self.lie(name, message))
            self.held = []
        else:
            super().step()

    def lie(self, name, message):
        rng, says = self.rng, said(message)
        kind, pool = says.WhichOneof("kind"), self.pool[says.parent]
        if message.piece.vector == wire.UPDATE and self.tries("junk"):
            message.piece.data = rng.randbytes(6) + message.piece.data[6:]
        if not kind:
            return message
        content = getattr(says, kind)
        if kind == "start" and self.tries("claim"):
            says.samples = rng.choice([1, 400, 10**6])
        if kind == "declaration" and not self.history.repeated and self.tries("steer"):
            content.norms[0] = rng.choice([0, 1, content.norms[0] - 8, content.norms[0] + 80])
            content.peaks = bytes([rng.choice([0, 1, 25, 60])]) * len(content.peaks)
            self.tampered.add((name, self.history.work))
        if kind == "declaration" and self.tries("related keys", 0.3):
            other = pb.Statement.FromString(
                pool.get((rng.choice(self.honest), kind), message.statement).body
            )
            content.mask_keys[:] = map(equivalent_key, other.declaration.mask_keys)
            self.borrowed.update(content.mask_keys)
        if kind in ("scan", "audit") and self.tries("vote"):
            content.verdict = rng.choice(
                [pb.CLEAN, pb.ALARM, pb.BACKDOOR, pb.RUINED, pb.INCONCLUSIVE]
            )
        if kind == "projections" and self.tries("projection"):
            content.masks[rng.randrange(len(content.masks))] += rng.choice([1, 2**40])
        if kind == "findings" and self.tries("finding"):
            content.convicted[:] = self.honest[:1]
        signed = self.sign(name, samples=says.samples, **{kind: content})
        return wire.Up(parent=message.parent, statement=pool.setdefault((name, kind), signed))

    def forge(self):
        """An entry of the adversary's own, on evidence that it picks."""
        rng, history = self.rng, self.history
        shown = {*self.allies, *rng.sample(self.honest, rng.randint(1, len(self.honest)))}
        picked = (
            s
            for (n, kind), s in self.pool[history.head].items()
            if n in shown and kind != "endorsement"
        )
        evidence, choice = statements.verify_all(picked, history), rng.random()
        if choice < 0.3:
            return decisions.void(history, evidence, rng.sample(self.honest, rng.randint(0, 1)))
        with contextlib.suppress(PeerError):
            if choice < 0.9 and (decision := decisions.justify(history, evidence)):
                return decision.entry
        entry = pb.Entry(format=rules.CURRENT.version, height=history.height, parent=history.head)
        if history.step is Step.ROUND:
            evidence.sort(key=lambda statement: statement.signer)
            entry.evidence.extend(statement.signed for statement in evidence)
            entry.cohort.members.extend(statement.signer for statement in evidence)
        else:
            entry.findings.convicted.extend(self.honest[: len(self.allies)])
            active = [name for name in self.allies if name in history.members.active]
            entry.evidence.extend(self.sign(name, findings=entry.findings) for name in active)
        return entry

    def tell(self, name, **kind):
        self.perform(name, self.clients[name].receive(wire.Down(parent=self.history.head, **kind)))

    def usurp(self):
        """Propose one entry to everyone, or two to two groups, and certify whatever it can."""
        history, rng = self.history, self.rng
        real = self.stores[COORDINATOR].blobs.get(self.coordinator._state.step_item("proposal"))
        order = rng.sample(self.honest, len(self.honest))
        cut = rng.choice([len(order), len(order), len(order) // 2])
        for entry, group in ((self.forge().SerializeToString(), order[:cut]), (real, order[cut:])):
            endorsement = pb.Endorsement(entry=hashlib.sha256(entry).digest())
            for name in group:
                self.tell(name, proposal=entry)
            signed = [
                s
                for (n, kind), s in self.pool[history.head].items()
                if n in group and pb.Statement.FromString(s.body).endorsement == endorsement
            ]
            active = [name for name in self.allies if name in history.members.active]
            signed += [self.sign(name, endorsement=endorsement) for name in active]
            for name in group:
                self.tell(name, certificate=pb.Certificate(entry=entry, endorsements=signed))
        longest = max((self.stores[name].ledger for name in self.honest), key=len)
        if len(longest) > history.height:
            self.moves["usurped"] += 1
            self.stores[COORDINATOR].ledger[:] = longest
            self.restart_coordinator()

    def play(self):
        """Run until the end, or until the adversary has stalled the run. Returns which."""
        quantised = Attempt.quantised

        def uploading(attempt):
            if attempt.name in self.honest:
                self.knowledge.note(attempt)
            elif (attempt.cohort.signed and "junk" in self.lies) or self.tries("inflate", 0.3):
                self.tampered.add((attempt.name, attempt.cohort.work))
                return quantised(attempt) * self.rng.choice([2, 40])
            return quantised(attempt)

        with (
            patch.object(Attempt, "quantised", uploading),
            np.errstate(all="ignore"),
            contextlib.suppress(UnreachableError, HaltedError),
        ):
            for _ in range(MAX_MOVES):
                if self.coordinator.done:
                    break
                self.step()
        self.check()
        return self.history.step.value if self.history.ended else "stalled"

    def check(self):
        require(not self.knowledge.exposed(), "what the adversary saw determines no honest update")
        chains = sorted((self._chain(name) for name in self.honest), key=lambda c: len(c.heads))
        longest = chains[-1]
        require(
            all(c.heads == longest.heads[: len(c.heads)] for c in chains), "there is one history"
        )
        history = longest.origin()
        for serialised in longest.certificates:
            head, cohort, majority = history.head, history.sums.cohort, history.members.majority
            entry = history.apply(pb.Certificate.FromString(serialised).entry)
            if entry.HasField("audit"):
                self.check_verdict(self.pool[head], entry.audit.verdict, majority)
            if entry.HasField("round") and cohort.purpose is Step.ROUND:
                self.check_round(cohort, self.changes[entry.round.model], history.round)
        require(
            not set(history.members.convicted) & set(self.honest), "no honest member is convicted"
        )
        require(
            not set(history.suspects.ranked) & set(self.honest), "no honest member is suspected"
        )
        if not self.lies & set(COORDINATOR_LIES) and history.halt is Halt.TOO_MANY_FAILURES:
            anonymous = sum(failure.cause == "spoiled" for failure in history.failures)
            require(anonymous < 2, "whoever spoils a sum twice is named")
        self.moves["convicted"] += len(history.members.convicted)

    def check_verdict(self, pool, verdict, majority):
        audits = (pool[name, "audit"] for name in self.honest if (name, "audit") in pool)
        votes = Counter(pb.Statement.FromString(signed.body).audit.verdict for signed in audits)
        agreed = [vote for vote, count in votes.items() if count >= majority]
        require(
            agreed in ([], [verdict]), "no choice of evidence changes an honest majority's verdict"
        )

    def check_round(self, cohort, change, number):
        updates = {name: self.learners[name].update(number) for name in cohort.members}
        honest = [name for name in cohort.members if name in self.honest]
        heaviest = max(cohort.weights[name] for name in honest)
        require(max(cohort.weights.values()) <= 4.001 * heaviest, "no liar takes the average")
        # Four times a declared honest norm, and twice that for a weight four times the usual.
        longest = max(
            np.linalg.norm(self.learners[name].update(n))
            for name in self.honest
            for n in range(1, number + 1)
        )
        require(np.linalg.norm(change) <= 9 * longest, "the step is bounded")
        require(
            np.linalg.norm(change) <= 1.001 * cohort.limit(PARAMETERS), "the step is as declared"
        )
        if not any((name, cohort.work) in self.tampered for name in cohort.members):
            exact = sum(
                cohort.weights[n] * cohort.shrink(n)[PARAMETERS] * u for n, u in updates.items()
            )
            require(
                np.linalg.norm(change - exact) < 0.01 * np.linalg.norm(exact), "the sum is right"
            )


@lru_cache
def _kits(folder, members, screened):
    settings = {
        "run": {"rounds": 2, "max_failures": 4},
        "screening": {"rule": "alignins" if screened else "off", "budget": 0.5},
        "deadlines": {"pause": 1},
    }
    return make_kits(folder / f"adversary-{members}-{screened}", "abcde"[:members], **settings)


def run(seeds, folder):
    """Returns counts of the endings and of the adversary's moves. A broken promise raises."""
    totals = Counter()
    with quick():
        for seed in seeds:
            rng = random.Random(seed)
            adversary = Adversary(_kits(folder, rng.choice([3, 4, 5, 5]), rng.random() < 0.15), rng)
            try:
                totals[adversary.play()] += 1
            except ViolationError as error:
                raise ViolationError(f"schedule {seed} broke: {error}") from error
            totals += adversary.moves
    return totals
