"""The losses that the default loop can infer. A new one is a class in `OBJECTIVES`."""

import math
from typing import Protocol

import torch
from torch import nn

from fedwarden.client.model.quality import Quality
from fedwarden.common.errors import SetupError, UnknownTaskError

UNLABELLED = -100  # The target that torch's cross-entropy skips.
VOID_PIXEL = 255  # Segmentation data sets mark a pixel to skip so.


class Objective(Protocol):
    """What one model's outputs and its data's targets mean.

    Attributes:
        name: Of the loss, the same at every site.
        labels: How many labels an example can have, if each has exactly one.
        softmax_axis: That of the labels, if the model may return a softmax over them.
        has_accuracy: Whether a prediction is either right or wrong.
    """

    name: str
    labels: int | None
    softmax_axis: int | None
    has_accuracy: bool

    def __init__(self, output: torch.Tensor, target: torch.Tensor, sigmoid: bool) -> None:
        """Recognise the objective from an output's shape, and from a sample's targets.

        Raises:
            UnknownTaskError: It is another.
            SetupError: It is this one, but the data does not fit the model.
        """

    def loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The mean over a batch. Probabilities have been turned back into logits."""

    def quality(self, output: torch.Tensor, target: torch.Tensor) -> Quality: ...


def _quality(hits: torch.Tensor, known: torch.Tensor, mean_loss: torch.Tensor) -> Quality:
    """Each example counts as one, however many pixels or labels it has."""
    each, loss = len(known) / known.numel(), float(mean_loss)
    examples = each * int(known.sum())
    correct = each * int((hits & known).sum()) if math.isfinite(loss) else 0
    return Quality(correct, examples, loss * examples)


def _squeezed(tensor: torch.Tensor) -> list[int]:
    """An example's shape, without the axes of length one."""
    return [size for size in tensor.shape[1:] if size != 1]


class Labels:
    """One label for each example, pixel or token: as a number, one-hot, or as probabilities."""

    has_accuracy = True

    def __init__(self, output: torch.Tensor, target: torch.Tensor, sigmoid: bool) -> None:
        if output.ndim < 2:
            raise UnknownTaskError
        self._soft = target.shape[1:] == output.shape[1:] and output.shape[1] > 1
        if self._soft:
            sums_to_one = (target.float().sum(1) - 1).abs().max() < 1e-3 and target.min() >= 0
            axes = [1] if sums_to_one and not sigmoid else []
        elif (target != target.long()).any():
            axes = []
        else:
            axes = [
                axis
                for axis in sorted({1, output.ndim - 1})
                if output.shape[axis] > 1 and _squeezed(output.select(axis, 0)) == _squeezed(target)
            ]
        # In a square output of sequences, nothing shows which axis is which.
        if not axes or (len(axes) > 1 and output.ndim == 3):
            raise UnknownTaskError
        self._axis = axes[0]
        self.softmax_axis: int | None = self._axis
        self._count, dense = output.shape[self._axis], output.ndim > 2
        self.labels = None if dense else self._count
        self.name = "cross-entropy" + (" for each pixel or token" if dense else "")
        self._skipped = [UNLABELLED, *([VOID_PIXEL] if dense and self._count < VOID_PIXEL else [])]
        seen = set() if self._soft else set(target.long().unique().tolist())
        if stray := seen - {*self._skipped, *range(self._count)}:
            raise SetupError(
                f"the data has the label {min(stray)}, but the model has 0 to {self._count - 1}"
            )
        if self._count == 2 and seen == {0, VOID_PIXEL}:
            raise SetupError(_UNSCALED_MASKS)

    def loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        logits = output.movedim(self._axis, 1)
        if self._soft:
            return nn.functional.cross_entropy(logits, target.to(logits.dtype))
        numbers = self.numbers(target).view(logits.select(1, 0).shape)
        if len(self._skipped) > 1:
            numbers = numbers.masked_fill(numbers == VOID_PIXEL, UNLABELLED)
        total = nn.functional.cross_entropy(logits, numbers, reduction="sum")
        return total / (numbers != UNLABELLED).sum().clamp(min=1)

    def numbers(self, target: torch.Tensor) -> torch.Tensor:
        return (target.float().argmax(1) if self._soft else target.long()).reshape(len(target), -1)

    def quality(self, output: torch.Tensor, target: torch.Tensor) -> Quality:
        numbers = self.numbers(target)
        known = (numbers >= 0) & (numbers < self._count)
        hits = output.argmax(self._axis).view(numbers.shape) == numbers
        target = target if self._soft else numbers.masked_fill(~known, UNLABELLED)
        return _quality(hits, known, self.loss(output, target))


class _Elementwise:
    """One output for each value of the target. A target of NaN is skipped."""

    softmax_axis: int | None = None
    labels: int | None = None

    def __init__(self, output: torch.Tensor, target: torch.Tensor) -> None:
        if not output.ndim or _squeezed(output) != _squeezed(target):
            raise UnknownTaskError

    def _known(self, target: torch.Tensor) -> torch.Tensor:
        return ~target.isnan()

    def _losses(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def loss(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        known = self._known(target).view(output.shape)
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        losses = self._losses(output, target.to(output.dtype).view(output.shape).where(known, 0))
        return losses.where(known, 0).sum() / known.sum().clamp(min=1)

    def quality(self, output: torch.Tensor, target: torch.Tensor) -> Quality:
        hits = (output.view(target.shape) > 0) == (target > 0.5)
        return _quality(hits, self._known(target), self.loss(output, target))


class YesOrNo(_Elementwise):
    """One logit for each question: a diagnosis, each of several labels, or each pixel."""

    has_accuracy = True

    def __init__(self, output: torch.Tensor, target: torch.Tensor, sigmoid: bool) -> None:
        super().__init__(output, target)
        several = bool(_squeezed(output))
        values = set(target[target.isfinite() & (target.float() != UNLABELLED)].unique().tolist())
        if values == {0, VOID_PIXEL}:
            raise SetupError(_UNSCALED_MASKS)
        if several and 1 in values:
            values.discard(VOID_PIXEL)
        if not values <= {0, 1}:
            whole = all(value == int(value) for value in values)
            if whole and (len(values) == 2 or values == {-1, 0, 1}):  # Codes, and not amounts.
                *lower, highest = map(int, sorted(values))
                raise SetupError(
                    f"the targets are {', '.join(map(str, lower))} and {highest}; make them 0 and "
                    f"1, and any that is unknown {UNLABELLED}"
                )
            raise UnknownTaskError
        self.labels = None if several else 2
        self.name = "binary cross-entropy" + (" for each label or pixel" if several else "")

    def numbers(self, target: torch.Tensor) -> torch.Tensor:
        return target.float().nan_to_num(UNLABELLED).long()

    def _known(self, target: torch.Tensor) -> torch.Tensor:
        return (target.float() >= 0) & (target.float() != VOID_PIXEL)

    def _losses(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(output, target, reduction="none")


class Regression(_Elementwise):
    name, has_accuracy = "mean squared error", False

    def __init__(self, output: torch.Tensor, target: torch.Tensor, sigmoid: bool) -> None:
        super().__init__(output, target)

    def _losses(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return (output - target).square()


_UNSCALED_MASKS = "the targets are 0 and 255; divide them by 255"
OBJECTIVES: list[type[Objective]] = [Labels, YesOrNo, Regression]
