"""An entry is replayed under the rules that it names, and nobody can choose older ones."""

import pytest

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import decisions, rules, statements
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import federate


def before_the_audit(made, version):
    """The history of a run that is up to its final audit, with every entry in one format."""
    federation = federate(made)
    federation.run(lambda: federation.history.step is Step.AUDIT)
    history = federation.coordinator.chain.origin()
    for record in federation.coordinator.chain.records():
        record.entry.format = version
        history.apply(record.entry.SerializeToString())
    return history


def inconclusive(made, history, under):
    audit = pb.Audit(model=history.subject, verdict=pb.INCONCLUSIVE)
    signed = [statements.sign(kit.identity(), history, audit=audit) for kit in made.values()]
    entry = decisions.justify(history, statements.verify_all(signed, history), under).entry
    return entry.SerializeToString()


@pytest.mark.parametrize(
    ("under", "step", "round_"), [(rules.FIRST, Step.HALTED, 0), (rules.CURRENT, Step.FINISHED, 3)]
)
def test_one_audit_has_the_meaning_of_its_own_format(kits, under, step, round_):
    made = kits()
    history = before_the_audit(made, version=1)
    history.apply(inconclusive(made, history, under))
    assert (history.step, history.model.round) == (step, round_)


def test_an_upgraded_client_endorses_no_new_entry_under_the_old_rules(kits):
    made = kits()
    history = before_the_audit(made, version=1)
    decisions.check(history, inconclusive(made, history, rules.CURRENT))
    with pytest.raises(PeerError, match="older rules than its reports"):
        decisions.check(history, inconclusive(made, history, rules.FIRST))


@pytest.mark.parametrize(("version", "message"), [(1, "goes back"), (99, "another fedwarden")])
def test_a_ledger_takes_neither_older_rules_nor_unknown_ones(kits, version, message):
    federation = federate(kits())
    federation.run_to_round(2)
    entry = decisions.void(federation.history, [], [])
    entry.format = version
    with pytest.raises(PeerError, match=message):
        decisions.check(federation.history, entry.SerializeToString())
    with pytest.raises(PeerError, match=message):
        federation.coordinator.chain.append(pb.Certificate(entry=entry.SerializeToString()))
