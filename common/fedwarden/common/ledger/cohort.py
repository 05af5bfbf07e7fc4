"""A cohort: the members whose updates are summed, and all that its ledger entry fixes."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from fedwarden.common.ledger.bounds import PARAMETERS, Pair
from fedwarden.common.ledger.steps import Step
from fedwarden.common.secure_sum import declared
from fedwarden.proto.v1 import ledger_pb2 as pb


def nonce_hash(nonce: bytes) -> bytes:
    return hashlib.sha256(b"fedwarden nonce\0" + nonce).digest()


def declarations_digest(statements: Iterable[pb.Signed]) -> bytes:
    """What a vote on a set of declarations names."""
    hashes = sorted(hashlib.sha256(signed.body).digest() for signed in statements)
    return hashlib.sha256(b"fedwarden declarations\0" + b"".join(hashes)).digest()


def declared_norms(declaration: pb.Declaration) -> Pair:
    return tuple(map(declared.norm_of, declaration.norms))


@dataclass(frozen=True)
class Cohort:
    """One attempt at a sum.

    Attributes:
        purpose: The step in which its members declared.
        height, digest: Of its ledger entry. The digest covers every key and norm in it.
        work: Names the updates, which members store so that a repeat sums the same ones.
        subject: The digest of the model that they start from.
        signed: Uploads are signed and every client adds them itself, so that they can be inspected.
        screened: A sample of each update is opened once the sum is fixed.
        invited: Those who were asked to declare. In a signed sum each has a mask key for each.
        left_out: Those who declared, and whom the screening rule did not keep.
        declarations, samples, bounds: By member, in the roster's order.
        typical: The norm of an update of each member's weight, going by the other declarations.
    """

    purpose: Step
    height: int
    digest: bytes
    work: str
    subject: bytes
    signed: bool
    screened: bool
    invited: tuple[str, ...]
    left_out: tuple[str, ...]
    declarations: Mapping[str, pb.Declaration]
    samples: Mapping[str, int]
    bounds: Mapping[str, Pair]
    typical: Mapping[str, float]

    @cached_property
    def members(self) -> tuple[str, ...]:
        return tuple(self.declarations)

    @cached_property
    def weights(self) -> dict[str, float]:
        """Each member's share of the average."""
        total = sum(self.samples[name] for name in self.members)
        return {name: self.samples[name] / total for name in self.members}

    def norms(self, member: str) -> Pair:
        """The most that a member may contribute, before its weight: as declared, or its bound."""
        norms = declared_norms(self.declarations[member])
        return tuple(map(min, norms, self.bounds[member], strict=True))

    def shrink(self, member: str) -> Pair:
        """What a member multiplies its update by, to bring it within its bound."""
        pairs = zip(self.norms(member), declared_norms(self.declarations[member]), strict=True)
        return tuple(allowed / norm if allowed < norm else 1.0 for allowed, norm in pairs)

    def limit(self, group: int) -> float:
        """The largest norm that the sum can have: beta, in docs/protocol.md."""
        return math.fsum(self.weights[name] * self.norms(name)[group] for name in self.members)

    def coherence(self, norm: float) -> float:
        """The norm of the parameters' sum, over what updates of the usual length could give."""
        most = math.fsum(
            self.weights[name] * min(self.typical[name], self.norms(name)[PARAMETERS])
            for name in self.members
        )
        return norm / most if most else 0

    @property
    def chance_coherence(self) -> float:
        """That of the declared updates, if they were at right angles to each other."""
        parts = (self.weights[name] * self.norms(name)[PARAMETERS] for name in self.members)
        return self.coherence(math.sqrt(math.fsum(part * part for part in parts)))

    def declared(self, member: str) -> float:
        """The norm of a member's change to the parameters, before any scaling down."""
        return declared_norms(self.declarations[member])[PARAMETERS]

    @property
    def still(self) -> bool:
        """Whether every member declares that its training changed nothing."""
        return not any(any(declaration.norms) for declaration in self.declarations.values())

    @property
    def trained(self) -> bool:
        """Whether any changed a parameter. BatchNorm's buffers move without an optimiser."""
        return any(map(self.declared, self.declarations))

    def stride(self, member: str) -> float:
        """How many times the typical norm a member has declared."""
        return self.declared(member) / (self.typical[member] or math.inf)

    def mask_key(self, owner: str, peer: str) -> bytes:
        keys = self.declarations[owner].mask_keys
        return keys[self.invited.index(peer) if self.signed else 0]

    def peers(self, member: str) -> list[str]:
        return [name for name in self.members if name != member]
