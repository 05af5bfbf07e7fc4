"""A model's loss and accuracy on this site's data."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.model.quality import Measurement, Quality
from fedwarden.client.training.adapter import ModelAdapter
from fedwarden.client.training.batches import to_device
from fedwarden.client.training.sources import Source, Step
from fedwarden.client.training.user_code import users_code
from fedwarden.common.ledger import metrics

Score = Callable[[Any, int], Quality]  # From a batch of so many examples.


class Evaluator:
    """Evaluates checkpoints. With no way to `score` a batch, it scores no examples.

    Args:
        sample: A few of the site's examples, which are quick to evaluate in every round.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        device: torch.device,
        score: Score | None,
        sample: list[Step],
        holdout: Source | None,
        *,
        has_accuracy: bool,
    ) -> None:
        self._adapter, self._device, self._score = adapter, device, score
        self._sample, self._holdout, self._has_accuracy = sample, holdout, has_accuracy
        # A round's model is the next's baseline.
        self._recent: dict[tuple[bytes, bytes], Quality] = {}

    def on_sample(self, model: Checkpoint) -> Quality:
        key = model.digest, model.local
        if self._score and key not in self._recent:
            self._adapter.load(model)
            newest = key, self._total(self._sample, "a sample of the data")
            self._recent = dict([*self._recent.items(), newest][-2:])
        return self._recent.get(key, Quality())

    def reported(self, model: Checkpoint) -> Quality:
        """On the holdout, if this site has one."""
        if not self._score or not self._holdout:
            return self.on_sample(model)
        self._adapter.load(model)
        return self._total(self._holdout.in_order(self._holdout.batch_size), "the holdout")

    def try_holdout(self) -> None:
        """Score its first batch, with the module as it is."""
        if self._score and self._holdout:
            self._total(islice(self._holdout.in_order(self._holdout.batch_size), 1), "the holdout")

    def measure(self, model: Checkpoint) -> dict[str, Measurement]:
        """This site's share in the pooled accuracy and loss."""
        quality, found = self.reported(model), {}
        totals = {"accuracy": quality.correct} if self._has_accuracy else {}
        for name, total in (totals | {"loss": quality.loss}).items() if self._score else ():
            value = total / quality.examples if quality.examples else float("nan")
            found[name] = Measurement(
                metrics.weighted(value, quality.examples),
                {name: value},
                training_data=not self._holdout,
                # A classifier's loss differs widely among sites that are all doing well.
                higher_is_better=True if name == "accuracy" else None if totals else False,
            )
        return found

    @torch.no_grad()
    def _total(self, steps: Iterable[Step], name: str) -> Quality:
        assert self._score
        self._adapter.model.eval()  # In training mode, BatchNorm would change the model.
        with users_code(f"evaluating the model on {name}"):
            parts = (part for step in steps for part in step)
            return sum((self._score(to_device(b, self._device), n) for b, n in parts), Quality())
