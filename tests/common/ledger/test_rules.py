"""An entry is replayed under the rules that it names, and nobody can choose older ones."""

import pytest

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import decisions, rules
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import federate


@pytest.mark.parametrize(
    ("version", "step", "round_"), [(1, Step.HALTED, 0), (2, Step.FINISHED, 3)]
)
def test_one_audit_has_the_meaning_of_its_own_format(kits, version, step, round_):
    federation = federate(kits(), {"audit_says": "inconclusive"})
    federation.run()
    history = federation.coordinator.chain.origin()
    for record in federation.coordinator.chain.records():
        record.entry.format = version
        history.apply(record.entry.SerializeToString())
    assert (history.step, history.model.round) == (step, round_)


def test_a_client_endorses_no_entry_under_the_old_rules_even_at_the_start_of_a_ledger(kits):
    history = federate(kits()).history
    entry = decisions.void(history, [], [])
    decisions.check(history, entry.SerializeToString())
    entry.format = rules.FIRST.version
    with pytest.raises(PeerError):
        decisions.check(history, entry.SerializeToString())


@pytest.mark.parametrize(("version", "message"), [(1, "goes back"), (99, "another fedwarden")])
def test_a_ledger_takes_neither_older_rules_nor_unknown_ones(kits, version, message):
    federation = federate(kits())
    federation.run_to_round(2)
    entry = decisions.void(federation.history, [], [])
    entry.format = version
    with pytest.raises(PeerError, match=message):
        federation.coordinator.chain.append(pb.Certificate(entry=entry.SerializeToString()))
