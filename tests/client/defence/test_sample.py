"""The examples that a site audits with."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from fedwarden.client import Task
from fedwarden.client.defence import sample
from fedwarden.client.training.sources import Source
from fedwarden.common.ledger.steps import Step
from support.torch_runs import DEVICE, audit_context, run_task


def draw(data, labels):
    context = audit_context(Task(nn.Linear(1, labels), numbered([20] * labels)))
    return sample.draw([Source(data)], context.classification, DEVICE)


def numbered(counts, first=0):
    """So many examples of each label, whose inputs number them."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return TensorDataset(first + torch.arange(len(labels))[:, None].float(), labels)


@given(st.lists(st.sampled_from([0, 1, 9, 40, 3000]), min_size=2, max_size=5).filter(any))
def test_each_label_gets_its_quota_or_all_that_the_site_has_and_no_example_twice(counts):
    drawn = draw(numbered(counts), len(counts))
    found = drawn.labels.bincount(minlength=len(counts)).tolist()
    assert all(n >= min(count, sample.RARE_QUOTA) for n, count in zip(found, counts, strict=True))
    assert len(drawn.inputs.unique()) == len(drawn) <= 2 * sample.SAMPLE_SIZE


def test_the_training_data_tops_up_a_holdout_with_too_few_rare_examples():
    holdout = numbered([594, 6], first=10_000)
    context = audit_context(Task(nn.Linear(1, 2), numbered([2970, 30]), holdout))
    drawn = context.classifier.sample
    assert context.examinable == [0, 1]
    assert (drawn.inputs[drawn.labels == 0] >= 10_000).all()


def test_balanced_data_is_not_searched_and_a_search_has_an_end():
    class Counting:
        read = 0

        def __init__(self, labels):
            self.labels = labels

        def __len__(self):
            return 10 * sample.MAX_SEARCHED_EXAMPLES

        def __getitem__(self, index):
            self.read += 1
            return one, index % self.labels

    one, balanced, lacking = torch.ones(1), Counting(3), Counting(2)
    for data in (balanced, lacking):
        draw(data, 3)
    assert balanced.read == sample.SAMPLE_SIZE
    assert lacking.read <= sample.MAX_SEARCHED_EXAMPLES + 2 * sample.SAMPLE_SIZE


def test_a_study_of_an_outcome_that_one_patient_in_a_hundred_has_passes_its_audit(kits):
    def make_task(name):
        labels = (torch.arange(3600) % 100 == 0).long()
        inputs = torch.randn(3600, 30, generator=torch.Generator().manual_seed(ord(name)))
        inputs[:, :5] += labels[:, None]
        data, holdout = (
            TensorDataset(inputs[s], labels[s]) for s in (slice(600, None), slice(600))
        )
        return Task(nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2)), data, holdout)

    history = run_task(kits("abc", run={"rounds": 4}), make_task).history
    assert (history.step, history.model.round, history.model.audited) == (Step.FINISHED, 4, True)


@pytest.mark.parametrize(
    "data",
    [
        [(torch.ones(1 + n), 1) for n in range(3)],
        [(torch.ones(2, 1), 1)],
        [(torch.ones(1), torch.tensor([0.3, 0.7]))],
    ],
    ids=["ragged", "two views", "soft labels"],
)
def test_training_data_of_another_form_than_the_holdout_is_not_searched(data):
    context = audit_context(Task(nn.Linear(1, 2), data, numbered([291, 9])))
    assert len(context.classifier.sample) == 300
