"""The phases of every step, and the messages that each phase allows.

Both state machines walk this table, each with one handler for a phase, and both refuse a message
that no phase of the present step lists. In a phase the members speak first, and the coordinator
then publishes the result. The last phase of a step collects the reports that decide its entry.

    sealed round      train > scale > upload > scan > certify
    screened round    train > scale > upload > draw > screen > scan > certify
    new group secret  deal > key > certify
    other steps       start, audit, remedy or confirm > certify

Messages are named by their field in the protos, and a piece of a vector as in "scale piece". Those
outside any step, such as certificates and the parcels of a member who is catching up, are allowed
at any time and are not listed.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.steps import Step
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum.bfv import SUM_BYTES
from fedwarden.common.secure_sum.chunks import BINS, piece_count
from fedwarden.proto.v1 import federation_pb2 as wire


@dataclass(frozen=True, eq=False)
class Phase:
    """One exchange within a step.

    Attributes:
        name: What logs and `status` call it.
        members_send, coordinator_sends: The messages that it allows.
        deadline: The setting in `[deadlines]` that limits the wait for the members.
        speakers: The members who may send those messages.
        applies: Whether a step with this history has the phase.
    """

    name: str
    members_send: tuple[str, ...]
    coordinator_sends: tuple[str, ...] = ()
    deadline: Literal["train", "exchange", "audit"] = "exchange"
    speakers: Callable[[History], Collection[str]] = lambda history: history.charter.roster
    applies: Callable[[History], bool] = lambda _: True

    def seconds(self, history: History) -> float:
        return float(getattr(history.charter.deadlines, self.deadline))


def _screened(history: History) -> bool:
    return history.screened


def _sealed(history: History) -> bool:
    return not history.screened


DEAL = Phase("deal", ("deal",), ("deal",), speakers=lambda history: [history.dealer])
KEY = Phase("key", ("opened",))
START = Phase("start", ("start",), deadline="audit")
TRAIN = Phase("train", ("ready", "decline"), ("cohort",), deadline="train")
SCALE = Phase("scale", ("scale piece",), ("scale piece",))
MASKED_UPLOAD = Phase("upload", ("update piece",), ("update piece",), applies=_sealed)
STORED_UPLOAD = Phase("upload", ("update piece",), ("fixed",), applies=_screened)
DRAW = Phase("draw", ("reveal",), ("draw", "sample piece"), applies=_screened)
SCREEN = Phase("screen", ("kept",), ("kept", "update piece"), applies=_screened)
SCAN = Phase("scan", ("scan",))
AUDIT = Phase("audit", ("audit",), deadline="audit")
REMEDY = Phase("remedy", ("cuts",), deadline="audit")
CONFIRM = Phase("confirm", ("audit",), deadline="audit")
# It ends every step, and may cut one short. Here the coordinator speaks first.
CERTIFY = Phase("certify", ("endorsement",), ("proposal",))

_ROUND = (TRAIN, SCALE, MASKED_UPLOAD, STORED_UPLOAD, DRAW, SCREEN, SCAN)
TABLE: dict[Step, tuple[Phase, ...]] = {
    Step.KEY: (DEAL, KEY),
    Step.START: (START,),
    Step.ROUND: _ROUND,
    Step.UNLEARN: _ROUND,
    Step.AUDIT: (AUDIT,),
    Step.REMEDY: (REMEDY,),
    Step.CONFIRM: (CONFIRM,),
    Step.FINISHED: (),
    Step.HALTED: (),
}

# How many values each secure sum adds up, once the starting model is certified.
_LENGTHS: dict[int, Callable[[History], int]] = {
    wire.SCALE: lambda history: history.started.tensors * BINS,
    wire.UPDATE: lambda history: (
        Strata.of(history).length if history.screened else history.started.values
    ),
}


def plan(history: History) -> list[Phase]:
    """The phases of the next step, in order, up to its reports."""
    return [phase for phase in TABLE[history.step] if phase.applies(history)]


def report_kind(history: History) -> str:
    """The kind of statement that decides the next step."""
    return TABLE[history.step][-1].members_send[0]


def length(history: History, vector: int) -> int:
    """How many values the next round's sum of `vector` has."""
    return _LENGTHS[vector](history)


def piece_kind(vector: "wire.Sum.ValueType") -> str:
    name = wire.Sum.Name(vector) if vector in wire.Sum.values() else "unknown"
    return f"{name.lower()} piece"


def check_from_member(history: History, member: str, kind: str) -> None:
    """Refuse a message that this member may not send in the next step."""
    _check(history, kind, lambda p: kind in p.members_send and member in p.speakers(history))


def check_from_coordinator(history: History, kind: str) -> None:
    """Refuse a message that the coordinator may not send in the next step."""
    _check(history, kind, lambda phase: kind in phase.coordinator_sends)


def check_download(history: History, piece: wire.Piece) -> None:
    """Refuse a piece that the next step does not have, before it takes up memory."""
    check_from_coordinator(history, piece_kind(piece.sum))
    if piece.sum != wire.SAMPLE:
        if piece.index >= piece_count(length(history, piece.sum)):
            raise PeerError("a piece lies beyond the end of the sum")
    elif piece.index >= len(history.charter.members) or len(piece.data) > SUM_BYTES:
        raise PeerError("a sample beyond the charter's budget of one chunk for each update")


def _check(history: History, kind: str, lists_it: Callable[[Phase], bool]) -> None:
    listing = [phase for phase in (*TABLE[history.step], CERTIFY) if lists_it(phase)]
    if not listing:
        raise PeerError(f"a {kind!r} message is out of place in the {history.step.value} step")
    if not any(phase.applies(history) for phase in listing):
        raise PeerError(
            f"a {kind!r} message belongs to the {listing[0].name} phase, which the charter does "
            "not allow here"
        )
