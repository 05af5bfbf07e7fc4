"""From a certified set of declarations to a cohort, with its weights and bounds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedwarden.common.ledger import bounds, tallies
from fedwarden.common.ledger.cohort import Cohort, declared_norms
from fedwarden.common.ledger.steps import TRAINING, Step
from fedwarden.proto.v1 import ledger_pb2 as pb

if TYPE_CHECKING:
    from fedwarden.common.ledger.history import History


def cohort(history: History, entry: pb.Entry, digest: bytes) -> Cohort | None:
    """Fix any new weights and bounds in `history`, and return the cohort that `entry` opens.

    There is none if a new member's claim is outsized: the admin may yet change that weight.
    """
    purpose, repeated, invited = history.step, history.repeated, history.invited
    members, sums, signed, work = history.members, history.sums, history.signs, history.work
    said = {s.signer: s.declaration for s in tallies.statements(entry) if s.HasField("declaration")}
    members.claim(tallies.claims(entry))
    if members.outsized:
        return None
    weights: Mapping[str, int] = members.weights
    if repeated:  # The same updates under another weight would show the one whose weight changed.
        weights = repeated.samples
    elif purpose is Step.DIRECTION:  # It has unit length at every site, so all count alike.
        weights = dict.fromkeys(said, 1)
    samples = {name: weights[name] for name in said}
    allowance = bounds.allowances(samples, members.dishonest)
    norms = {name: declared_norms(declaration) for name, declaration in said.items()}
    usual = bounds.reference(norms, allowance, members.dishonest)
    if repeated:
        limits = repeated.bounds
    elif purpose is Step.DIRECTION:
        limits = dict.fromkeys(said, bounds.DIRECTION)
    else:
        limits = sums.bounds.fix(
            (purpose, history.subject),
            usual,
            allowance,
            follows_last_round=purpose is Step.ROUND,
            defended=history.charter.defence.policy.bounds,
        )
    screened = history.screened and purpose in TRAINING
    sums.openings[history.subject] += screened
    sums.records.update(zip(said, entry.cohort.records, strict=False))
    left_out = tuple(name for name in invited if name in said and name not in entry.cohort.members)
    return Cohort(
        purpose=purpose,
        height=history.height,
        digest=digest,
        work=work,
        subject=history.subject,
        signed=signed,
        screened=screened,
        invited=invited,
        left_out=repeated.left_out if repeated else left_out,
        declarations={name: said[name] for name in entry.cohort.members},
        samples=samples,
        bounds=limits,
        typical={name: usual[bounds.PARAMETERS] * times for name, times in allowance.items()},
    )
