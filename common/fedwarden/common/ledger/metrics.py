"""Metrics that are pooled under masks, so that no member's own figure shows.

A member's share in one is a row of 64-bit words, and the masks cancel if the whole cohort reports.
A share in a weighted mean holds the weight, and the value times that. A share in a torchmetrics
metric holds its states. Only clients can turn those into figures, which they add to their
endorsements.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from fedwarden.common.ledger.tallies import statements
from fedwarden.common.limits import MAX_SAMPLES
from fedwarden.proto.v1 import ledger_pb2 as pb

WORDS, _BITS = 3, 48  # A real number takes these words of so many bits, the first for its fraction.
_LARGEST = 2.0 ** (2 * _BITS)
MAX_NAMES, MAX_NAME_LENGTH = 100, 64
_FORMAT_1_LOSS_SCALE = 2**16


@dataclass(frozen=True)
class Pooled:
    """A round's figures by name, and which of them some site measured on training data."""

    values: dict[str, float] = field(default_factory=dict)
    on_training_data: tuple[str, ...] = ()

    def __str__(self) -> str:
        groups = [
            ", ".join(
                describe(n, v)
                for n, v in self.values.items()
                if (n in self.on_training_data) == trained
            )
            for trained in (False, True)
        ]
        return "; ".join(filter(None, [groups[0], groups[1] and f"{groups[1]} on training data"]))


def describe(name: str, value: float) -> str:
    return (
        f"{name} {value:.1%}" if name == "accuracy" and 0 <= value <= 1 else f"{name} {value:.4g}"
    )


def is_name(name: str) -> bool:
    return 0 < len(name.encode()) <= MAX_NAME_LENGTH and name.isprintable()


def encode(value: float) -> list[int]:
    """As words that can be added up one by one. A NaN counts as zero."""
    whole = 0 if math.isnan(value) else round(min(max(value, -_LARGEST), _LARGEST) * 2**_BITS)
    return [whole % 2**_BITS, (whole >> _BITS) % 2**_BITS, whole >> 2 * _BITS]


def decode_all(words: Sequence[int]) -> list[float]:
    rows = (words[start : start + WORDS] for start in range(0, len(words), WORDS))
    return [sum(word << _BITS * n for n, word in enumerate(row)) / 2**_BITS for row in rows]


def weighted(value: float, weight: float) -> list[int]:
    """A share in a mean. A value that is not finite is left out of it."""
    return encode(weight) + encode(value * weight) if math.isfinite(value) else [0] * 2 * WORDS


def totals(entry: pb.Entry) -> dict[str, tuple[list[int], list[pb.Share]]]:
    """For each metric that the whole cohort reported: the sum of its words, and its shares."""
    summed, found = set(entry.round.cohort) - set(entry.round.left_out), {}
    shares: dict[str, dict[str, pb.Share]] = defaultdict(dict)
    for says in statements(entry) if summed else ():
        for share in says.scan.shares if says.signer in summed else ():
            shares[share.name][says.signer] = share
    for name, by_member in shares.items():
        rows = [share.masked for share in by_member.values()]
        if len(rows) == len(summed) and len(set(map(len, rows))) == 1:
            words = [(sum(column) + 2**63) % 2**64 - 2**63 for column in zip(*rows, strict=True)]
            # Each share starts with a one. Masks that do not cancel leave a random number there.
            if words[:1] == [len(summed)]:
                found[name] = words[1:], list(by_member.values())
    return found


def pooled(entry: pb.Entry, endorsements: Iterable[pb.Signed] = ()) -> Pooled:
    """A round's metrics, given the endorsements in its certificate."""
    if entry.format == 1:
        return _of_format_1(entry)
    values, trained, found = {}, [], totals(entry)
    for name, (words, shares) in found.items():
        if any(share.states for share in shares):
            continue
        weight, total = decode_all(words) if len(words) == 2 * WORDS else (0, 0)
        if weight > 0:
            values[name] = total / weight
            trained += [name] if any(share.training_data for share in shares) else []
    if len(values) < len(found):
        values = values | {n: v for n, v in _computed(endorsements).items() if n not in values}
    return Pooled({name: v for name, v in values.items() if is_name(name)}, tuple(trained))


def _computed(endorsements: Iterable[pb.Signed]) -> dict[str, float]:
    """The middle value of each figure that most endorsers worked out."""
    said = [pb.Statement.FromString(signed.body).endorsement.figures for signed in endorsements]
    values: dict[str, list[float]] = defaultdict(list)
    for figures in said:
        for name, value in {figure.name: figure.value for figure in figures}.items():
            values[name] += [value] if abs(value) < _LARGEST else []
    return {name: median(found) for name, found in values.items() if 2 * len(found) > len(said)}


def _of_format_1(entry: pb.Entry) -> Pooled:
    said = (s.scan.masked_metrics for s in statements(entry) if s.signer in entry.round.cohort)
    rows = [row for row in said if len(row) == 3]
    if not rows or len(rows) < len(entry.round.cohort):
        return Pooled()
    correct, examples, loss = (sum(column) % 2**64 for column in zip(*rows, strict=True))
    if correct > examples or not 0 < examples <= len(rows) * MAX_SAMPLES:
        return Pooled()
    return Pooled({"accuracy": correct / examples, "loss": loss / _FORMAT_1_LOSS_SCALE / examples})
