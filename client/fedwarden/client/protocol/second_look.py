"""Judging the samples that a screened round opens: against each other, and against the first."""

from collections.abc import Generator, Mapping

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedwarden.client.protocol.attempt import Attempt
from fedwarden.client.protocol.inbox import StepInbox
from fedwarden.client.protocol.store import samples_name
from fedwarden.common.ledger.bounds import PARAMETERS
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.protocol.effects import Effect, Effects, Write
from fedwarden.common.screening import selection, shifts
from fedwarden.common.screening.result import Floats


def remember(inbox: StepInbox, digests: Mapping[str, bytes], first: Floats) -> Effects:
    """Store each member's first sample, and its digest, until the updates have been summed."""
    rows = dict(zip(digests, np.ascontiguousarray(first, np.float32), strict=True))
    rows |= {f"{name} digest": np.frombuffer(d, np.uint8) for name, d in digests.items()}
    yield Write(samples_name(inbox.history.work), safetensors.numpy.save(rows))


def first_samples(inbox: StepInbox, cohort: Cohort) -> Floats | None:
    """Those of the cohort, as its bounds scale them; None if this client was not shown them."""
    stored = inbox.store.blobs.get(samples_name(cohort.work))
    shown = safetensors.numpy.load(stored) if stored else {}
    for name, declaration in cohort.declarations.items():
        # A repeated cohort declares no samples, since they are those of its first attempt.
        if name not in shown or declaration.sample not in (b"", shown[f"{name} digest"].tobytes()):
            return None
    return np.array([shown[n] * cohort.shrink(n)[PARAMETERS] for n in cohort.members], float)


def flagged(
    inbox: StepInbox,
    attempt: Attempt,
    first: Floats | None,
    at: NDArray[np.int64],
    opened: NDArray[np.int64],
) -> Generator[Effect, None, list[str]]:
    """Members who showed one update, and had another summed. Never half of the cohort.

    Args:
        opened: What each put into the sum at the coordinates `at`, in whole units.
    """
    cohort, model, layout = attempt.cohort, attempt.model, attempt.model.layout
    learned = layout.learned_at(at)
    at, weights = at[learned], np.array(list(cohort.weights.values()))
    units = attempt.fixed_point.units[layout.tensors_at(at)]
    updates = opened[:, learned] * units / weights[:, None]
    guards = inbox.history.charter.screening.guards
    outliers = selection.far_out(updates, model.values[at].astype(float), weights, guards)
    shifted = [] if first is None else (yield from _shifted(inbox, cohort, first, updates))
    places = dict.fromkeys([*shifted, *outliers])
    return [cohort.members[place] for place in sorted(list(places)[: (len(updates) - 1) // 2])]


def _shifted(
    inbox: StepInbox, cohort: Cohort, first: Floats, opened: Floats
) -> Generator[Effect, None, list[int]]:
    """Add this round to the evidence that first samples are false, and say whose are."""
    store, roster = inbox.store, list(inbox.history.charter.roster)
    evidence = np.zeros((len(roster), len(roster)))
    if stored := store.blobs.get(store.shifts):
        record = safetensors.numpy.load(stored)
        # After a restart within this step, its shifts are not added twice.
        evidence = record["before" if record["height"] == cohort.height else "after"]
    places = [roster.index(name) for name in cohort.members]
    present, after = np.ix_(places, places), evidence.copy()
    after[present], found = shifts.accumulate(evidence[present], first, opened)
    record = {"height": np.array([cohort.height]), "before": evidence, "after": after}
    yield Write(store.shifts, safetensors.numpy.save(record))
    return found
