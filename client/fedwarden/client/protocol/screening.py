"""A client's vote on whose updates a screened round keeps."""

import logging

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.inbox import Script, StepInbox
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.protocol.effects import Log
from fedwarden.common.screening import selection
from fedwarden.common.screening.strata import Strata
from fedwarden.common.secure_sum import quantisation
from fedwarden.common.secure_sum.channel import Channel
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

WEAK_SAMPLE = 4096  # Values. With fewer, docs/results.md shows more attackers getting through.


def vote(
    inbox: StepInbox,
    model: Checkpoint,
    cohort: Cohort,
    channel: Channel,
    chunk: int,
    ranges: NDArray[np.float32],
) -> Script[None]:
    """Decrypt the drawn chunk of each upload, run the charter's rule, and sign what it keeps."""
    history, charter, layout = inbox.history, inbox.history.charter, model.layout
    at, rows = Strata.of(history).coordinates(chunk), []
    for place, member in enumerate(cohort.members):
        data = yield from inbox.piece(wire.SAMPLE, place)
        rows.append(channel.sample(member, chunk, data)[: len(at)])
    # BatchNorm's statistics follow each site's data, and would make honest sites look odd.
    learned = layout.learned_at(at)
    weights = np.array([cohort.weights[member] for member in cohort.members])
    units = quantisation.units(ranges)[layout.tensors_at(at[learned])]
    updates = np.array(rows)[:, learned] * units / weights[:, None]
    values = model.values[at[learned]].astype(float)
    if not history.round and len(values) < WEAK_SAMPLE:
        yield Log(
            f"the sample has only {len(values)} values, and under {WEAK_SAMPLE} lets more "
            "attackers through; the admin can raise screening.budget",
            logging.WARNING,
        )
    custom = charter.screening.rule == "custom"
    rule = inbox.learner.rule if custom else selection.rule(charter.screening)
    assert rule
    places = selection.select(rule, updates, values, weights, charter.run.min_cohort)
    yield from inbox.sign_and_send("kept", pb.Kept(cohort=cohort.digest, places=places.tolist()))
