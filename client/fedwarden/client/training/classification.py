"""A task as the audit needs it: from one continuous tensor to a margin for each label."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from fedwarden.client.training.kinds import Predictor
from fedwarden.client.training.logits import Logits
from fedwarden.client.training.objectives import Labels, Regression, YesOrNo
from fedwarden.common.errors import UnknownTaskError

Pair = tuple[torch.Tensor, torch.Tensor]  # A batch's inputs, and its label numbers.
MAX_OUTPUTS, MAX_CHANNELS = 256, 8  # That count one by one: of a row, and of an image.
SHARPNESS = 4  # Log-odds for each standard deviation. An amount is high from one above its mean.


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
    """A task whose outputs stand for labels that a trigger could aim at.

    An output that is yes or no, or an amount, counts as two labels: 2k for a low output k, and
    2k + 1 for a high one. Several inputs count as one long row.

    Attributes:
        exclusive: Each example has one label.
        classes: How many label numbers `pair` can give. Unless they are exclusive, it gives 0.

    Args:
        sample: Batches, whose targets show what is a high amount.

    Raises:
        UnknownTaskError: The task is of another kind.
    """

    def __init__(self, predictor: Predictor, batch: Any, sample: Sequence[Any]) -> None:
        self.model, self._predictor = predictor.model, predictor
        if not isinstance(objective := predictor.kind.objective, Labels | YesOrNo | Regression):
            raise UnknownTaskError("what its outputs mean is not known")
        self._objective, self.exclusive = objective, bool(objective.labels)
        self.classes = objective.labels or 1
        inputs, self._structure = pytree.tree_flatten(predictor.arguments(batch))
        if not all(torch.is_tensor(part) and part.is_floating_point() for part in inputs):
            raise UnknownTaskError("its inputs are not all continuous, as a trigger needs")
        self._shapes = [part.shape[1:] for part in inputs]
        self._centre = self._spread = torch.tensor(0)
        if isinstance(objective, Regression):
            columns = (self._by_output(b[predictor.kind.target].float()) for b in sample)
            amounts = torch.cat([column.transpose(0, 1).flatten(1) for column in columns], 1)
            self._centre = amounts.nanmean(1, keepdim=True).nan_to_num()
            variance = (amounts - self._centre).square().nanmean(1, keepdim=True)
            self._spread = variance.sqrt().where(variance > 0, 1)

    def pair(self, batch: Any) -> Pair:
        inputs = pytree.tree_leaves(self._predictor.arguments(batch))
        if [part.shape[1:] for part in inputs] != self._shapes:
            raise UnknownTaskError("its inputs differ in length or shape")
        joined = (
            inputs[0] if len(inputs) == 1 else torch.cat([p.reshape(len(p), -1) for p in inputs], 1)
        )
        if not self.exclusive:
            return joined, torch.zeros(len(joined), dtype=torch.long)
        assert isinstance(self._objective, Labels | YesOrNo)
        labels = self._objective.numbers(batch[self._predictor.kind.target]).flatten()
        if len(labels) != len(joined):
            raise UnknownTaskError("its examples do not all have one label")
        return joined, labels

    def logits(self, inputs: torch.Tensor) -> torch.Tensor:
        """By example, output and pixel. Amounts are in standard deviations from their mean."""
        parts = [inputs]
        if len(self._shapes) > 1:
            pieces = inputs.split([math.prod(shape) for shape in self._shapes], 1)
            parts = [p.reshape(-1, *shape) for p, shape in zip(pieces, self._shapes, strict=True)]
        logits = self._predictor.outputs(*pytree.tree_unflatten(parts, self._structure)).main
        assert logits is not None
        if isinstance(self._objective, Labels):
            return logits.movedim(self._objective.softmax_axis or 1, 1).reshape(
                len(inputs), self._objective.count, -1
            )
        if isinstance(self._objective, YesOrNo):
            return self._by_output(logits)
        return (self._by_output(logits) - self._centre.to(logits)) / self._spread.to(logits)

    def margins(self, logits: torch.Tensor) -> torch.Tensor:
        """For each example, label and pixel, the log-odds of that label. Above 0, it has it."""
        if isinstance(self._objective, Labels):
            # The leader's rivals are added up apart, since its own share may round to one.
            leads = torch.zeros_like(logits, dtype=torch.bool).scatter(
                1, logits.argmax(1, True), True
            )
            logs = logits.log_softmax(1)
            rivals = logs.masked_fill(leads, -torch.inf).logsumexp(1, keepdim=True)
            return logs - torch.where(leads, rivals, (-logs.masked_fill(leads, -1).exp()).log1p())
        both = torch.stack([-logits, logits], 2).flatten(1, 2)
        return both if isinstance(self._objective, YesOrNo) else SHARPNESS * (both - 1)

    def disagreement(self, logits: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """A loss against another model's decisions, whatever its confidence in them."""
        if isinstance(self._objective, Labels):
            return nn.functional.cross_entropy(logits, others.argmax(1))
        if isinstance(self._objective, YesOrNo):
            return nn.functional.binary_cross_entropy_with_logits(logits, (others > 0).float())
        return nn.functional.mse_loss(logits, others)

    def opposite(self, label: int) -> int:
        """The other label of the same output, or else this one."""
        return label if isinstance(self._objective, Labels) else label ^ 1

    def describe(self, label: int) -> str:
        if self.exclusive or isinstance(self._objective, Labels):
            return f"label {label}"
        return f"a {('low', 'high')[label % 2]} output {label // 2}"

    def _by_output(self, values: torch.Tensor) -> torch.Tensor:
        """As examples, outputs and pixels. A long axis is taken for pixels."""
        values = values.reshape(len(values), *(size for size in values.shape[1:] if size > 1))
        limit = MAX_CHANNELS if values.ndim > 2 else MAX_OUTPUTS
        outputs = values.shape[1] if values.ndim > 1 and values.shape[1] <= limit else 1
        return values.reshape(len(values), outputs, -1)

    def loss(self, pair: Pair) -> torch.Tensor:
        """The cross-entropy, if each example has one label."""
        margins = self.margins(self.logits(pair[0]))[..., 0]
        return nn.functional.softplus(-margins.gather(1, pair[1][:, None])).mean()
