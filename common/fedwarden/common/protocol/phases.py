"""The phases of every step, and the messages that each phase allows. See docs/protocol.md.

Both state machines walk this table, each with one handler for a phase, and both refuse a message
that no phase of the present step lists. In a phase the members speak first, and the coordinator
then publishes the result. The last phase of a step collects the reports that decide its entry.

    declaring   train [> screen] > certify
    summing     upload [> draw > commit > open] > scan > certify
    inspecting  project > disclose > find > certify
    new secret  deal > key > certify
    the rest    start, audit, remedy or confirm > certify

The phases in brackets are screening's. Messages are named by their field in the protos, a bundle of
statements as in "reveal bundle", and a piece of a vector as in "update piece". Those outside any
step, such as certificates and the parcels of a member who is catching up, are allowed at any time.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.steps import DECLARING, Step
from fedwarden.common.screening import samples
from fedwarden.common.secure_sum import signed
from fedwarden.common.secure_sum.chunks import piece_count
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
    speakers: Callable[[History], Collection[str]] = lambda history: history.members.active
    applies: Callable[[History], bool] = lambda _: True

    @property
    def statement(self) -> str:
        """The kind of statement that the members sign in it."""
        return self.members_send[0]

    def seconds(self, history: History) -> float:
        return float(getattr(history.charter.deadlines, self.deadline))


def _invited(history: History) -> Collection[str]:
    return history.invited


def _cohort(history: History) -> Collection[str]:
    return history.sums.open.members


def _screened(history: History) -> bool:
    return history.sums.open.screened


DEAL = Phase("deal", ("deal",), ("deal bundle",), speakers=lambda history: [history.dealer])
KEY = Phase("key", ("opened",))
START = Phase("start", ("start",), deadline="audit")
TRAIN = Phase(
    "train", ("declaration", "decline"), ("retry",), "train", _invited, lambda h: not h.selects
)
TRAIN_AND_SHOW = Phase(
    "train",
    ("declaration", "decline", "sample piece"),
    ("retry", "declaration bundle", "sample piece"),
    "train",
    _invited,
    lambda history: history.selects,
)
SCREEN = Phase("screen", ("kept",), applies=lambda history: history.selects)
PACKED_UPLOAD = Phase(
    "upload",
    ("update piece", "decline"),
    ("update piece",),
    speakers=_cohort,
    applies=lambda history: not history.sums.open.signed,
)
SIGNED_UPLOAD = Phase(
    "upload",
    ("uploaded", "signed piece", "decline"),
    ("uploaded bundle", "signed piece"),
    speakers=_cohort,
    applies=lambda history: history.sums.open.signed,
)
DRAW = Phase("draw", ("reveal",), ("reveal bundle",), speakers=_cohort, applies=_screened)
COMMIT = Phase("commit", ("committed",), ("committed bundle",), speakers=_cohort, applies=_screened)
OPEN = Phase("open", ("opening piece",), ("opening piece",), speakers=_cohort, applies=_screened)
SCAN = Phase("scan", ("scan",))
PROJECT = Phase("project", ("projections",), ("projections bundle",), speakers=_cohort)
DISCLOSE = Phase(
    "disclose", ("disclosure",), ("disclosure bundle", "signed piece"), speakers=_cohort
)
FIND = Phase("find", ("findings",))
AUDIT = Phase("audit", ("audit",), deadline="audit")
REMEDY = Phase("remedy", ("cuts",), deadline="audit")
CONFIRM = Phase("confirm", ("audit",), deadline="audit")
# It ends every step, and may cut one short. Here the coordinator speaks first.
CERTIFY = Phase("certify", ("endorsement",), ("proposal",))

TABLE: dict[Step, tuple[Phase, ...]] = {
    Step.KEY: (DEAL, KEY),
    Step.START: (START,),
    **dict.fromkeys(DECLARING, (TRAIN, TRAIN_AND_SHOW, SCREEN)),
    Step.SUM: (PACKED_UPLOAD, SIGNED_UPLOAD, DRAW, COMMIT, OPEN, SCAN),
    Step.INSPECT: (PROJECT, DISCLOSE, FIND),
    Step.AUDIT: (AUDIT,),
    Step.REMEDY: (REMEDY,),
    Step.CONFIRM: (CONFIRM,),
    **dict.fromkeys((Step.VOUCH, Step.FINISHED, Step.HALTED), ()),
}


def plan(history: History) -> list[Phase]:
    """The phases of the next step, in order, up to its reports."""
    return [phase for phase in TABLE[history.step] if phase.applies(history)]


def sample_size(history: History, vector: int) -> int:
    """How many coordinates the next step's first sample, or its opening, has."""
    openings = history.sums.openings[history.subject] if vector == wire.OPENING else 0
    return samples.size(history.started.values, history.charter.screening.budget, openings)


def piece_sizes(history: History, vector: int) -> list[int]:
    """The bytes in each piece of a vector that one member signs for."""
    if vector == wire.SIGNED:
        return signed.piece_sizes(history.started.values)
    return [samples.sealed_bytes(sample_size(history, vector))]


def piece_kind(vector: wire.Vector.ValueType) -> str:
    name = wire.Vector.Name(vector) if vector in wire.Vector.values() else "unknown"
    return f"{name.lower()} piece"


def check_from_member(history: History, member: str, kind: str) -> None:
    """Refuse a message that this member may not send in the next step."""
    _check(history, kind, lambda p: kind in p.members_send and member in p.speakers(history))


def check_from_coordinator(history: History, kind: str) -> None:
    """Refuse a message that the coordinator may not send in the next step."""
    _check(history, kind, lambda phase: kind in phase.coordinator_sends)


def check_download(history: History, piece: wire.Piece) -> None:
    """Refuse a piece that the next step does not have, before it takes up memory."""
    check_from_coordinator(history, piece_kind(piece.vector))
    if piece.vector == wire.UPDATE:
        if piece.member or piece.index >= piece_count(history.started.values):
            raise PeerError("a piece lies beyond the end of the sum")
    elif (
        piece.member not in history.members.active
        or [len(piece.data)] != piece_sizes(history, piece.vector)[piece.index : piece.index + 1]
    ):
        raise PeerError("a piece is not of the size that the model and the charter allow")


def _check(history: History, kind: str, lists_it: Callable[[Phase], bool]) -> None:
    listing = [phase for phase in (*TABLE[history.step], CERTIFY) if lists_it(phase)]
    if not listing:
        raise PeerError(f"a {kind!r} message is out of place in the {history.step.value} step")
    if not any(phase.applies(history) for phase in listing):
        raise PeerError(
            f"a {kind!r} message belongs to a form of the {listing[0].name} phase that the charter "
            "and the ledger do not allow here"
        )
