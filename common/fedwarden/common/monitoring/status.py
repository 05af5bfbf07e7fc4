"""What `fedwarden status` shows."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from fedwarden.common.ledger import summary, wording
from fedwarden.common.ledger.metrics import Pooled
from fedwarden.common.membership.kit import Kit
from fedwarden.common.monitoring import progress
from fedwarden.common.storage import disk
from fedwarden.proto.v1 import federation_pb2 as wire


def follow(kit: Kit) -> Iterator[dict[str, Any]]:
    """The status each time that it is asked for. Each ledger entry is verified once."""
    chain = kit.chain([])
    while True:
        chain.extend(disk.read_ledger(kit.state, chain.history.height))
        notice = progress.read(kit.state)
        waiting = notice and {
            "phase": notice.phase,
            "members": list(notice.members),
            "seconds_left": notice.seconds_left,
            "paused": notice.paused,
            "remedy": wording.remedy(chain.history, notice),
        }
        pending = kit.charter.version > chain.history.charter.version
        pooled = summary.latest_metrics(chain.history, chain.certificates)
        yield summary.status(chain.history) | {
            "metrics": pooled.values,
            "metrics_on_training_data": list(pooled.on_training_data),
            "waiting": waiting,
            "charter_pending": pending,
        }


def in_words(state: dict[str, Any]) -> str:
    lines = [
        f"{state['state'].replace('_', ' ')}: {state['round']} of {state['rounds']} rounds done"
    ]
    if state["waiting"] and state["waiting"]["phase"]:
        waiting = dict(state["waiting"])
        remedy = waiting.pop("remedy")
        lines += filter(None, [wording.awaited(wire.Waiting(**waiting)), remedy])
    elif state["state"] == "running":
        lines.append("this party is stopped, or out of touch with the coordinator")
    lines += filter(None, [state["halt_reason"]])
    if state["charter_pending"]:
        lines.append("a newer charter takes effect once the members have certified it")
    elif state["caveat"] and state["caveat"] not in state["checks"]:
        lines.append(state["caveat"])
    lines += filter(None, [state["checks"]])
    if state["metrics"]:
        lines.append(f"pooled: {Pooled(state['metrics'], state['metrics_on_training_data'])}")
    if total := sum(state["weights"].values()):
        shares = (f"{name} {n:,} ({n / total:.0%})" for name, n in state["weights"].items())
        lines.append(f"samples that count: {', '.join(shares)}")
    lines += state["warnings"]
    if state["excused"]:
        lines.append(f"excused by the admin: {', '.join(state['excused'])}")
    lines += (wording.conviction(**conviction) for conviction in state["convictions"])
    for incident in state["incidents"]:
        labels = ", ".join(map(str, incident["labels"]))
        found = f"backdoor on label {labels}" if labels else "no backdoor named"
        outcome = (incident["outcome"] or "open").replace("_", " ")
        lines.append(f"incident in round {incident['round']}: {found}; {outcome}")
    if state["set_aside"]:
        rounds = ", ".join(map(str, state["set_aside"]))
        lines.append(f"models set aside, which `fedwarden export --round` writes: round {rounds}")
    if state["suspects"]:
        tiers = groupby(state["suspects"], state["suspicion"].get)
        ranked = "; ".join(f"{', '.join(names)} ({score:.3g})" for score, names in tiers)
        lines.append(f"suspects, likeliest first: {ranked}")
    return "\n".join(lines)
