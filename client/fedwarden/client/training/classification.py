"""Classification: each example is a pair of an input tensor and one label number."""

import math
from typing import Any

import torch
from torch import nn

from fedwarden.client.model.quality import Quality
from fedwarden.client.training.logits import Logits
from fedwarden.client.training.user_code import users_code
from fedwarden.common.errors import SetupError, UnknownTaskError

UNLABELLED = -100  # The label that torch's cross-entropy skips.
# An evaluation batch holds at most this many examples and input values, to bound its memory.
BATCH_EXAMPLES, BATCH_VALUES = 256, 1 << 21


def as_pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A batch's inputs, and its label numbers as one row."""
    if not (isinstance(batch, list | tuple) and len(batch) == 2) or not all(
        isinstance(part, torch.Tensor) for part in batch
    ):
        raise UnknownTaskError("each item of the data must be a pair (input tensor, label number)")
    inputs, labels = batch
    if labels.numel() != len(inputs) or (labels != labels.long()).any():
        raise UnknownTaskError("each label must be one whole number")
    return inputs, labels.flatten().long()


class CrossEntropy:
    """The mean cross-entropy of a model on a batch, on whichever device the model is."""

    def __init__(self, model: nn.Module) -> None:
        self.logits = Logits(model)
        self.device = next(model.parameters(), torch.empty(0)).device

    def __call__(self, batch: Any) -> torch.Tensor:
        inputs, labels = batch
        logits = self.logits(inputs.to(self.device, non_blocking=True))
        return nn.functional.cross_entropy(logits, labels.to(self.device, torch.long).flatten())


class Classification:
    """A model that gives logits or probabilities of shape (batch, labels)."""

    def __init__(self, model: nn.Module, examples: Any) -> None:
        inputs, labels = as_pair(examples)
        self._model, self.loss = model, CrossEntropy(model)
        self.logits = self.loss.logits
        self.batch_size = max(1, min(BATCH_EXAMPLES, BATCH_VALUES // inputs[0].numel()))
        model.eval()
        with users_code("running the model on a batch of the data"), torch.no_grad():
            outputs = self.logits(inputs[:2].to(self.loss.device))
        if not isinstance(outputs, torch.Tensor) or outputs.ndim != 2 or outputs.shape[1] < 2:
            is_tensor = isinstance(outputs, torch.Tensor)
            got = list(outputs.shape) if is_tensor else type(outputs).__name__
            raise UnknownTaskError(
                f"the model must return logits of shape (batch, labels), not {got}"
            )
        self.labels: int = outputs.shape[1]
        if stray := set(labels.tolist()) - {UNLABELLED, *range(self.labels)}:
            raise SetupError(
                f"the data has the label {min(stray)}, but the model has 0 to {self.labels - 1}"
            )

    @torch.no_grad()
    def quality(self, batch: Any) -> Quality:
        inputs, labels = (part.to(self.loss.device) for part in as_pair(batch))
        self._model.eval()  # In training mode, BatchNorm would change the model.
        logits = self.logits(inputs).float()
        labels = labels.masked_fill((labels < 0) | (labels >= self.labels), UNLABELLED)
        loss = float(nn.functional.cross_entropy(logits, labels, reduction="sum"))
        correct = int((logits.argmax(1) == labels).sum()) if math.isfinite(loss) else 0
        return Quality(correct, int((labels != UNLABELLED).sum()), loss)
