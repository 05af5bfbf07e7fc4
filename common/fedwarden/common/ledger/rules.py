"""The versions of the rules by which entries are decided and replayed.

Each entry's `format` names the rules that it was certified under, and it is replayed under those
for good. To change what an entry means, add a version here with a flag for the difference, and
keep the earlier meaning for the earlier versions. A ledger never goes back to older rules.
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
    """

    version: int
    keeps_undecided_models: bool


_VERSIONS = (Rules(1, keeps_undecided_models=False), Rules(2, keeps_undecided_models=True))
FIRST, CURRENT = _VERSIONS[0], _VERSIONS[-1]


def following(previous: Rules, version: int) -> Rules:
    """The rules that an entry names, given those of the entry before it."""
    rules = next((rules for rules in _VERSIONS if rules.version == version), None)
    if not rules:
        raise PeerError(f"an entry has format {version}, which needs another fedwarden release")
    if version < previous.version:
        raise PeerError(f"an entry goes back from format {previous.version} to {version}")
    return rules
