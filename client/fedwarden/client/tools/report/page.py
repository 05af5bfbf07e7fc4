"""Gathers what a kit knows about its run, and fills in the report's template."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import jinja2
import numpy as np

from fedwarden.client.protocol.measuring import own_figures
from fedwarden.client.protocol.store import ClientStore
from fedwarden.client.tools.report import figures
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import summary, tallies, wording
from fedwarden.common.ledger.incidents import Incident
from fedwarden.common.membership.kit import Kit
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.common.storage.files import write_private

MAX_CURVES = 12


@dataclass(frozen=True)
class _Case:
    """One incident as the page shows it."""

    incident: Incident
    timeline: list[summary.Record]
    reason: str = ""
    trigger: str = ""
    curve: str = ""
    stamped: str = ""


def write(kit: Kit, path: Path, inputs: np.ndarray | None = None) -> None:
    """Write the report. The ledger is verified first, so a changed one yields none.

    Args:
        inputs: Some of the site's own, to show with each recovered trigger.
    """
    chain = kit.chain()
    history, records = chain.history, chain.records()
    store = ClientStore(BlobStore(kit.state), history)
    rounds = [r for r in records if r.is_round]
    pooled: dict[str, dict[int, float]] = defaultdict(dict)
    for record in rounds:
        for name, value in record.metrics.values.items():
            pooled[name][record.round] = value
    own, trained = own_figures(store.blobs), {n for r in rounds for n in r.metrics.on_training_data}
    alarms = [incident.round for incident in history.incidents]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        ending=wording.ending,
        kit=kit,
        history=history,
        status=summary.status(history),
        records=records,
        votes=tallies.votes,
        label_names=dict(enumerate(history.charter.images.labels)),
        curves={
            name: figures.by_round(curve, {n: f[name] for n, f in own.items() if name in f}, alarms)
            for name, curve in islice(pooled.items(), MAX_CURVES)
        },
        latest=summary.latest_metrics(history, chain.certificates).values,
        own=own.get(history.model.round, {}) if history.start else {},
        on_training_data=trained,
        sent=Counter(name for r in rounds for name in r.entry.round.cohort),
        left_out=Counter(name for r in rounds for name in r.entry.round.left_out),
        amendments=[record for record in records if record.entry.HasField("amendment")],
        cases=[_case(incident, records, store, inputs) for incident in history.incidents],
    )
    write_private(path, page.encode())


def _case(
    incident: Incident, records: list[summary.Record], store: ClientStore, inputs: np.ndarray | None
) -> _Case:
    timeline = [records[height] for height in incident.entries]
    finding = store.finding(incident.audits[0]) if incident.audits else None
    if not finding:
        return _Case(incident, timeline)
    splice, searched = incident.splice, [point.base for point in finding.curve if point.cut]
    base = splice.base if splice and splice.base in searched else next(iter(searched), None)
    points = [point for point in finding.curve if point.base == base]
    chosen = splice.cut if splice and splice.base == base else None
    curve = figures.splice_curve(points, chosen) if points else ""
    trigger = finding.triggers[0]
    if inputs is not None and inputs.shape[1:] != trigger.pattern.shape:
        raise SetupError(
            "these inputs are not of the run's shape; give the task that the client ran"
        )
    stamped = "" if inputs is None else figures.stamped(trigger, inputs)
    return _Case(incident, timeline, finding.reason, figures.trigger(trigger), curve, stamped)
