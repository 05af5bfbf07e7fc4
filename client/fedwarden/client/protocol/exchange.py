"""A client's part in the encrypted sums of one round, sealed or screened."""

import hashlib
import logging
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import statements
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.protocol.effects import Effect, Effects, Log
from fedwarden.common.screening import selection
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum import quantisation
from fedwarden.common.secure_sum.channel import Channel
from fedwarden.common.secure_sum.chunks import BINS, piece_count
from fedwarden.common.secure_sum.masks import Masks
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

Result = TypeVar("Result")
Task = Generator[Effect | None, None, Result]
Steps = NDArray[np.int32]
WEAK_SAMPLE = 4096


@dataclass(frozen=True)
class Share:
    """What a member of the cohort brings."""

    update: NDArray[np.float32]
    masks: Masks
    nonce: bytes


@dataclass(frozen=True)
class Total:
    """The average update, in whole steps of each tensor's range.

    Attributes:
        heavy_chunk: In a screened round, a chunk that holds far more than its share.
    """

    steps: Steps
    limits: NDArray[np.float32]
    heavy_chunk: int | None = None


class Exchange:
    """Uploads this client's `share`, if it has one, and decrypts the cohort's sum."""

    def __init__(
        self, inbox: StepInbox, model: Checkpoint, cohort: Cohort, share: Share | None
    ) -> None:
        self._inbox, self._model, self._cohort, self._share = inbox, model, cohort, share
        self._history, self._name = inbox.history, inbox.identity.name

    def run(self) -> Task[Total]:
        """Raises `ChecksumError` if anything that it decrypts is not what the cohort uploaded."""
        share, sizes, steps = self._share, self._model.layout.sizes, None
        limits = yield from self._scale()
        agreed = hashlib.sha256(limits.tobytes()).digest()
        if share:
            yield from self._inbox.commit("scale", agreed)
            steps = quantisation.quantise(
                share.update, sizes, limits, self._cohort.weights[self._name]
            )
        if self._history.screened:
            return (yield from self._screened(agreed, steps, limits))
        channel = self._channel(agreed, len(self._model.values))
        yield from self._upload(channel, wire.UPDATE, steps, share.masks if share else None)
        return Total((yield from self._download(channel, wire.UPDATE)), limits)

    def _scale(self) -> Task[NDArray[np.float32]]:
        share, layout = self._share, self._model.layout
        channel = self._channel(b"scale", len(layout.sizes) * BINS)
        if share:
            peaks = quantisation.peaks(share.update, layout.sizes)
            yield from self._upload(channel, wire.SCALE, quantisation.marks(peaks), share.masks)
        histogram = yield from self._download(channel, wire.SCALE)
        limits = quantisation.ranges(histogram, len(self._cohort.members))
        for index in np.flatnonzero(peaks > limits) if share else ():
            yield Log(
                f"this site's change to {layout.averaged[index][0].names[0]} is thousands of "
                "times the cohort's median, and was clipped",
                logging.WARNING,
            )
        return limits

    def _screened(
        self, agreed: bytes, steps: Steps | None, limits: NDArray[np.float32]
    ) -> Task[Total]:
        inbox, history, cohort = self._inbox, self._history, self._cohort
        strata = Strata.of(history)
        channel = self._channel(agreed, strata.length)
        if steps is not None and not inbox.fixed:
            laid = strata.spread(steps, out=channel.total)  # The sum overwrites it later.
            yield from self._upload(channel, wire.UPDATE, laid, masks=None)
        yield from inbox.until(lambda: inbox.fixed)
        if self._share:
            yield from inbox.sign_and_send("reveal", pb.Reveal(nonce=self._share.nonce))
        yield from inbox.until(lambda: inbox.draw)
        assert inbox.draw
        chunk = cohort.draw(statements.verify_all(inbox.draw.statements, history), strata.chunks)
        if inbox.has_signed("kept"):
            yield from inbox.send_again("kept")
        elif not inbox.kept:
            yield from self._screen(channel, chunk, strata.coordinates(chunk), limits)
        yield from inbox.until(lambda: inbox.kept)
        assert inbox.kept
        kept = cohort.kept(statements.verify_all(inbox.kept.statements, history))
        if not kept:
            raise PeerError("a kept set that no majority signed")
        # Sums over two kept sets could be subtracted.
        yield from inbox.commit("kept set", repr(kept).encode())
        laid = yield from self._download(channel, wire.UPDATE, kept)
        weight = np.float32(sum(cohort.weights[name] for name in kept))
        return Total(strata.gather(laid, out=steps), limits / weight, strata.heavy_chunk(laid))

    def _screen(
        self, channel: Channel, chunk: int, at: NDArray[np.int64], limits: NDArray[np.float32]
    ) -> Task[None]:
        """Decrypt the chunk of each upload that lies `at` these coordinates, and sign a verdict."""
        inbox, cohort, layout = self._inbox, self._cohort, self._model.layout
        charter, rows = self._history.charter, []
        for place, member in enumerate(cohort.members):
            data = yield from inbox.piece(wire.SAMPLE, place)
            rows.append(channel.sample(member, chunk, data)[: len(at)])
        # BatchNorm's statistics follow each site's data, and would make honest sites look odd.
        learned = layout.learned_at(at)
        weights = np.array([cohort.weights[member] for member in cohort.members])
        units = np.ldexp(limits.astype(float), -quantisation.RANGE_BITS)
        units = units[layout.tensors_at(at[learned])]
        updates = np.array(rows)[:, learned] * units / weights[:, None]
        model = self._model.values[at[learned]].astype(float)
        if not self._history.round and len(model) < WEAK_SAMPLE:
            yield Log(
                f"the sample has only {len(model)} values, and under {WEAK_SAMPLE} lets more "
                "attackers through; the admin can raise screening.budget",
                logging.WARNING,
            )
        custom = charter.screening.rule == "custom"
        rule = inbox.learner.rule if custom else selection.rule(charter.screening)
        assert rule
        places = selection.select(rule, updates, model, weights, charter.run.min_cohort)
        yield from inbox.sign_and_send(
            "kept", pb.Kept(cohort=cohort.digest, places=places.tolist())
        )

    def _channel(self, purpose: bytes, length: int) -> Channel:
        cohort = self._cohort
        return Channel(self._inbox.store.secret, cohort.digest + purpose, cohort.members, length)

    def _upload(
        self,
        channel: Channel,
        kind: "wire.Sum.ValueType",
        values: Steps | None,
        masks: Masks | None,
    ) -> Effects:
        inbox = self._inbox
        # A sum that is already arriving has this client's upload in it.
        if values is not None and (kind, 0) not in inbox.pieces and not inbox.decided:
            for index, data in enumerate(channel.upload(self._name, values, masks)):
                yield from inbox.send(upload=wire.Piece(sum=kind, index=index, data=data))

    def _download(self, channel: Channel, kind: int, members: tuple[str, ...] = ()) -> Task[Steps]:
        for index in range(piece_count(len(channel.total))):
            channel.read(index, (yield from self._inbox.piece(kind, index)), members)
        return channel.total
