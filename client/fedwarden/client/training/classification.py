"""A task as the audit needs it: from one continuous tensor to a logit for each label."""

import math
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from fedwarden.client.training.kinds import Predictor
from fedwarden.client.training.logits import Logits
from fedwarden.client.training.objectives import Labels, YesOrNo
from fedwarden.common.errors import UnknownTaskError

Pair = tuple[torch.Tensor, torch.Tensor]  # A batch's inputs, and its label numbers.


class CrossEntropy:
    """The mean cross-entropy of a model on a pair of inputs and label numbers."""

    def __init__(self, model: nn.Module) -> None:
        self._logits = Logits(model)

    def __call__(self, batch: Any) -> torch.Tensor:
        inputs, labels = batch
        logits = self._logits.outputs(inputs).main
        assert logits is not None
        return nn.functional.cross_entropy(logits, labels.long().flatten())


class Classification:
    """One logit counts as two labels, and several inputs as one long row.

    Raises:
        UnknownTaskError: The task is of another kind.
    """

    def __init__(self, predictor: Predictor, batch: Any) -> None:
        self.model, self._predictor, objective = (
            predictor.model,
            predictor,
            predictor.kind.objective,
        )
        if not isinstance(objective, Labels | YesOrNo) or not objective.labels:
            raise UnknownTaskError("it does not give each example one label")
        self.labels, self._numbers = objective.labels, objective.numbers
        inputs, self._structure = pytree.tree_flatten(predictor.arguments(batch))
        if not all(torch.is_tensor(part) and part.is_floating_point() for part in inputs):
            raise UnknownTaskError("its inputs are not all continuous, as a trigger needs")
        self._shapes = [part.shape[1:] for part in inputs]

    def pair(self, batch: Any) -> Pair:
        inputs = pytree.tree_leaves(self._predictor.arguments(batch))
        if [part.shape[1:] for part in inputs] != self._shapes:
            raise UnknownTaskError("its inputs differ in length or shape")
        joined = (
            inputs[0] if len(inputs) == 1 else torch.cat([p.reshape(len(p), -1) for p in inputs], 1)
        )
        labels = self._numbers(batch[self._predictor.kind.target]).flatten()
        if len(labels) != len(joined):
            raise UnknownTaskError("its examples do not all have one label")
        return joined, labels

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        parts = [inputs]
        if len(self._shapes) > 1:
            pieces = inputs.split([math.prod(shape) for shape in self._shapes], 1)
            parts = [p.reshape(-1, *shape) for p, shape in zip(pieces, self._shapes, strict=True)]
        logits = self._predictor.outputs(*pytree.tree_unflatten(parts, self._structure)).main
        assert logits is not None
        logits = logits.reshape(len(inputs), -1)
        return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits

    def loss(self, pair: Pair) -> torch.Tensor:
        return nn.functional.cross_entropy(self.logits(pair[0]), pair[1])
