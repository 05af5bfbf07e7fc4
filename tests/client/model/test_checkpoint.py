"""Splicing, advancing and storing a model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.model.advance import advance
from fedwarden.client.model.checkpoint import BadCheckpointError, Checkpoint
from fedwarden.client.training.adapter import state_dict
from fedwarden.client.training.preparation import prepare
from support.odd_task import Odd
from support.torch_runs import DEVICE

DATA = TensorDataset(torch.randn(40, 4), torch.arange(40) % 3)


def layers(adapter):
    return {name: slot.layer for slot in adapter.layout.slots for name in slot.names}


def test_a_splice_takes_buffers_with_their_layer():
    adapter = prepare(Task(Odd(), DATA), DEVICE).adapter
    clean = adapter.snapshot()
    suspect = Checkpoint(clean.layout, clean.values + 1, clean.fixed, clean.change_norms)
    spliced = state_dict(suspect.splice(clean, layers(adapter)["twin.weight"]))
    assert torch.equal(spliced["norm.running_mean"], state_dict(suspect)["norm.running_mean"])
    assert torch.equal(spliced["twin.weight"], state_dict(clean)["twin.weight"])


def test_variances_stay_positive_and_buffers_stay_out_of_the_change_norms():
    start = prepare(Task(Odd(), DATA), DEVICE).adapter.snapshot()
    total = np.zeros(len(start.values), np.int32)
    for slot, span in start.layout.tensors:
        total[span] = -(2**22) * (slot.kind != "parameter")
    after = advance(start, total, np.full(len(start.layout.sizes), 8 / 2**22), rate=0.5)
    assert (state_dict(after)["norm.running_var"] > 0).all()
    assert (state_dict(after)["norm.running_mean"] == -8).all()
    assert not after.change_norms.any()


def test_a_checkpoint_opens_only_under_its_digest():
    start = prepare(Task(Odd(), DATA), DEVICE).adapter.snapshot()
    content = start.to_bytes()
    assert Checkpoint.from_bytes(content, start.digest).layout == start.layout
    for bad in (b"", content[:-1], content[:-1] + b"?", b"\x80\x04K\x01."):
        with pytest.raises(BadCheckpointError):
            Checkpoint.from_bytes(bad, start.digest)


@pytest.mark.parametrize("part", ["values", "fixed", "change_norms", "velocity"])
def test_the_digest_covers_every_array(part):
    start = prepare(Task(Odd(), DATA), DEVICE).adapter.snapshot()
    model = replace(start, change_norms=np.ones((1, 4)), velocity=np.ones_like(start.values))
    changed = getattr(model, part).copy()
    changed.reshape(-1).view(np.uint8)[-1] ^= 1
    with pytest.raises(BadCheckpointError, match="digest"):
        Checkpoint.from_bytes(replace(model, **{part: changed}).to_bytes(), model.digest)
