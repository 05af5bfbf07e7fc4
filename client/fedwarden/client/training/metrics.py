"""A model's accuracy and loss on this site's data."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Quality
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.client.training.kinds import TaskKind
from fedwarden.client.training.sampling import collate
from fedwarden.client.training.user_code import users_code


class Evaluator:
    """Evaluates checkpoints. A task of no known `kind` has no metrics, and scores no examples.

    Args:
        sample: A few of the site's examples, which are quick to evaluate in every round.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        kind: TaskKind | None,
        sample: list[Any],
        holdout: Dataset[Any] | None,
    ) -> None:
        self._adapter, self._kind, self._holdout = adapter, kind, holdout
        size = kind.batch_size if kind else 1
        starts = range(0, len(sample) if kind else 0, size)
        self._batches = [collate(sample[start : start + size]) for start in starts]
        self._recent: dict[bytes, Quality] = {}  # A round's model is the next one's baseline.

    def on_sample(self, model: Checkpoint) -> Quality:
        if self._kind and model.digest not in self._recent:
            self._adapter.load(model)
            newest = model.digest, self._total(self._batches)
            self._recent = dict([*self._recent.items(), newest][-2:])
        return self._recent.get(model.digest, Quality())

    def reported(self, model: Checkpoint) -> Quality:
        """This site's share of the pooled metrics: on its holdout, if it has one."""
        if not self._kind or self._holdout is None:
            return self.on_sample(model)
        self._adapter.load(model)
        return self.on_holdout()

    def on_holdout(self) -> Quality:
        """The results of the module as it now is."""
        if not self._kind or self._holdout is None:
            return Quality()
        with users_code("reading the holdout"):
            return self._total(DataLoader(self._holdout, self._kind.batch_size))

    def _total(self, batches: Iterable[Any]) -> Quality:
        assert self._kind
        parts = [self._kind.quality(batch) for batch in batches]
        return Quality(
            sum(part.correct for part in parts),
            sum(part.examples for part in parts),
            sum(part.loss for part in parts),
        )
