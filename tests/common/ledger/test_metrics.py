from fedwarden.common.ledger import metrics
from fedwarden.proto.v1 import ledger_pb2 as pb


def pooled(*shares, figures=(), **options):
    scans = [{"shares": [{"name": "x", "masked": words, **options}]} for words in shares]
    says = [pb.Statement(signer=str(n), scan=scan) for n, scan in enumerate(scans)]
    entry = pb.Entry(format=2, round={"cohort": [s.signer for s in says]}, evidence=signed(says))
    ends = [pb.Statement(endorsement={"figures": [{"name": n, "value": v}]}) for n, v in figures]
    return metrics.pooled(entry, signed(ends)).values


def signed(statements):
    return [pb.Signed(body=statement.SerializeToString()) for statement in statements]


def share(value, mask):
    return [(word + mask) % 2**64 for word in (1, *metrics.weighted(value, 2))]


def test_shares_whose_masks_do_not_cancel_give_no_metrics():
    assert pooled(share(-1, 2**62), share(4, -(2**62))) == {"x": 1.5}
    assert pooled(share(-1, 2**62), share(4, 0)) == {}
    assert pooled(share(-1, 0), share(4, 0)[:-1]) == pooled([], []) == {}


def test_a_minority_of_endorsers_neither_sets_nor_adds_a_figure():
    for lie in ("x", 1e9), ("x", float("nan")), ("y", 1):
        assert pooled([1, 5], [1, 6], states=True, figures=[("x", 0.5), lie, ("x", 0.5)]) == {
            "x": 0.5
        }
