"""A client's part in the metrics: its masked shares, and its own figures, which stay in its kit."""

import json
import logging
import math
from collections.abc import Generator, Mapping

import numpy as np

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.client.protocol.store import OWN_FIGURES
from fedwarden.common.ledger import metrics
from fedwarden.common.ledger.steps import Step
from fedwarden.common.protocol.effects import Effect, Effects, Log, Write
from fedwarden.proto.v1 import ledger_pb2 as pb

FAR_BELOW, FAR_ABOVE = (
    0.2,
    2,
)  # A score this much under the pooled one, or an error so many times it.


def shares(
    inbox: StepInbox, attempt: Attempt, model: Checkpoint
) -> Generator[Effect, None, list[pb.Share]]:
    """Measure a round's model, record the results, and mask them."""
    measured, found = inbox.learner.measure(model), []
    for name, measurement in measured.items():
        # The masks cancel only for one model. Otherwise a coordinator could show one member
        # another sum, and read that member's figures from the change in the total.
        labels = attempt.cohort.digest, b"metrics", model.digest, name.encode()
        words = np.array([1, *measurement.words], np.int64)
        masked = (words + attempt.masks.stream(*labels)(len(words))).view(np.uint64).tolist()
        flags = {"states": measurement.states, "training_data": measurement.training_data}
        found.append(pb.Share(name=name, masked=masked, **flags))
    own = {
        name: [value, measurement.higher_is_better]
        for measurement in measured.values()
        for name, value in measurement.own.items()
        if math.isfinite(value)
    }
    if own and attempt.cohort.purpose is Step.ROUND:
        line = json.dumps({"format": 1, "round": inbox.history.round + 1, "figures": own})
        earlier = inbox.store.blobs.get(OWN_FIGURES, b"")
        yield Write(OWN_FIGURES, earlier + line.encode() + b"\n")
    return found


def figures(inbox: StepInbox, entry: pb.Entry) -> list[pb.Figure]:
    """What the pooled states in a proposed entry come to."""
    states = {n: w for n, (w, said) in metrics.totals(entry).items() if any(s.states for s in said)}
    found = inbox.learner.pooled(states) if states else {}
    return [pb.Figure(name=n, value=v) for n, v in found.items()][: metrics.MAX_NAMES]


def own_figures(blobs: Mapping[str, bytes]) -> dict[int, dict[str, float]]:
    """This site's figures, by round and name."""
    rows = map(json.loads, blobs.get(OWN_FIGURES, b"").splitlines())
    return {row["round"]: {n: v for n, (v, _) in row["figures"].items()} for row in rows}


def compare(blobs: Mapping[str, bytes], round_number: int, pooled: metrics.Pooled) -> Effects:
    """Log this site's figures for a round, and warn of those far worse than the pooled ones."""
    last = blobs.get(OWN_FIGURES, b"").rstrip().rpartition(b"\n")[2]
    if not last or (row := json.loads(last))["round"] != round_number:
        return
    own, worse = {name: value for name, (value, _) in row["figures"].items()}, []
    yield Log(f"at this site: {metrics.Pooled(own, pooled.on_training_data)}")
    for name in filter(pooled.values.__contains__, own):
        usual, higher = pooled.values[name], row["figures"][name][1]
        below = higher and own[name] < usual - FAR_BELOW * (100 if usual > 1 else 1)
        if below or (higher is False and own[name] > FAR_ABOVE * usual > 0):
            worse.append(
                " here, and ".join(metrics.describe(name, value) for value in (own[name], usual))
                + " pooled"
            )
    if worse:
        yield Log(
            f"the model does far worse at this site: {'; '.join(worse)}. Check that every site "
            "scales its inputs and numbers its labels alike.",
            logging.WARNING,
        )
