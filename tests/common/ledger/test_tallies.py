from fedwarden.common.ledger import tallies
from fedwarden.proto.v1 import ledger_pb2 as pb


def pooled(*shares):
    says = [pb.Statement(signer=str(n), scan={"masked_metrics": s}) for n, s in enumerate(shares)]
    evidence = [pb.Signed(body=statement.SerializeToString()) for statement in says]
    return tallies.metrics(pb.Entry(round={"cohort": [s.signer for s in says]}, evidence=evidence))


def test_shares_whose_masks_do_not_cancel_give_no_metrics():
    mask, loss = 2**62, 4 * tallies.LOSS_SCALE
    assert pooled([1 + mask, 2 + mask, loss], [2**64 - mask] * 2 + [0]) == tallies.Metrics(0.5, 2)
    assert pooled([1 + mask, 2 + mask, loss], [0, 0, 0]) is None
