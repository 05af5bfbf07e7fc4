"""What each defence profile asks of the federation. The ledger reads these, never a profile's name.

A stored charter names its profile, so changing a policy changes how stored ledgers replay. That
takes a new version in `ledger/rules.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """How the votes of one profile's detector are acted on.

    Attributes:
        checks: Clients scan each round, and audit unless the charter turns that off.
        scheduled_audits: Audits also run every `defence.audit_every` rounds.
        alarm_needs_majority: A round passes unless a majority objects. Otherwise it passes only if
            a majority calls it clean.
        unlearns: Clients train against the triggers that they recover, and a repair may be a round
            of such training.
        drops_worse_last_round: A last round that raises both an alarm and the loss is rejected.
        bounds: Each update has a bound, and an alarm stands unless the declarations explain it.
        attributes: After a backdoor, the members' updates are measured to rank the suspects.
    """

    checks: bool = True
    scheduled_audits: bool = False
    alarm_needs_majority: bool = False
    unlearns: bool = False
    drops_worse_last_round: bool = False
    bounds: bool = False
    attributes: bool = False


POLICIES = {
    "default": Policy(
        scheduled_audits=True,
        unlearns=True,
        drops_worse_last_round=True,
        bounds=True,
        attributes=True,
    ),
    "paper": Policy(alarm_needs_majority=True),
    "off": Policy(checks=False),
}


def profile_names() -> str:
    *others, last = map(repr, POLICIES)
    return f"{', '.join(others)} or {last}"
