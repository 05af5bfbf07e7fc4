"""The versions of the rules by which entries are replayed.

Each entry's `format` names the rules that it was certified under, and it is replayed under those
for good. To change what an entry means, add a version here with a flag for the difference, and
keep the earlier meaning for the earlier versions. New entries are decided under the current rules
only, and a ledger never goes back to older ones.
"""

from dataclasses import dataclass

from fedwarden.common.errors import PeerError


@dataclass(frozen=True)
class Rules:
    """One version of the rules.

    Attributes:
        keeps_undecided_models: An audit with no majority costs no training, and what a rollback
            drops is set aside. Otherwise the run returns to the last audited model, and later
            models are deleted.
        majority_certifies: A certificate needs only a majority's endorsements.
        suspects_whole_cohorts: Everyone who was present for an incident is a suspect. Otherwise an
            enquiry follows it.
        repairs_count_as_failures: Even a repair that succeeds counts towards `run.max_failures`.
        new_defence_restarts_incident: If a charter changes the defence, the open incident is
            judged again from its first audit.
        retries_unlearning: Unless absences are skipped, an attempt at unlearning that is given up
            is made again. Otherwise it counts as a repair that failed.
    """

    version: int
    keeps_undecided_models: bool = True
    majority_certifies: bool = False
    suspects_whole_cohorts: bool = False
    repairs_count_as_failures: bool = False
    new_defence_restarts_incident: bool = True
    retries_unlearning: bool = True


FIRST = Rules(
    1,
    keeps_undecided_models=False,
    majority_certifies=True,
    suspects_whole_cohorts=True,
    repairs_count_as_failures=True,
    new_defence_restarts_incident=False,
    retries_unlearning=False,
)
CURRENT = Rules(2)


def following(previous: Rules, version: int) -> Rules:
    """The rules that an entry names, given those of the entry before it."""
    rules = next((rules for rules in (FIRST, CURRENT) if rules.version == version), None)
    if not rules:
        raise PeerError(f"an entry has format {version}, which needs another fedwarden release")
    if version < previous.version:
        raise PeerError(f"an entry goes back from format {previous.version} to {version}")
    return rules
