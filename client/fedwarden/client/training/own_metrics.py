"""What a task's `evaluate` returns, as shares that the federation can add up under masks."""

import copy
import logging
import math
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fedwarden.client.model.quality import Measurement
from fedwarden.client.training.user_code import users_code
from fedwarden.common.errors import SetupError
from fedwarden.common.ledger import metrics

log = logging.getLogger("fedwarden")
DIGITS = 4
_LOWER = re.compile(r"loss|error|perplexity|(?<![a-z])(r?mse|mae)(?![a-z])", re.IGNORECASE)
_HIGHER = re.compile(r"acc|auc|auroc|dice|f1|iou|recall|precision|sensitiv|specific", re.IGNORECASE)


class OwnMetrics:
    """Runs `evaluate` on the module as it now is.

    Attributes:
        averaged: The torchmetrics metrics whose states cannot be added up, each with the reason.

    Args:
        weight: This site's, in a mean over the sites.
    """

    def __init__(self, model: nn.Module, evaluate: Callable[[Any], Any], weight: int) -> None:
        self._model, self._evaluate, self._weight = model, evaluate, weight
        self._templates: dict[str, Any] = {}
        self.averaged: dict[str, str] = {}

    def measure(self, room: int) -> dict[str, Measurement]:
        """Each metric, in at most `room` words of states."""
        with users_code("the task's evaluate"):
            results = self._evaluate(self._model.eval())
            if not hasattr(results, "items"):
                raise SetupError(
                    "the task's evaluate must return its results by name, as in {'auroc': 0.8}, "
                    f"and not a {type(results).__name__}"
                )
            found: dict[str, Measurement] = {}
            for name, result in results.items():
                if not isinstance(name, str) or not metrics.is_name(name):
                    raise SetupError(f"a metric's name must be one short line, not {name!r:.80}")
                found |= self._measure(name, result, room - _words(found))
            # Afterwards, since a collection's metrics share their states.
            for _, result in results.items():
                if _is_metric(result):
                    result.reset()
        if len(found) > metrics.MAX_NAMES:
            raise SetupError(
                f"the task's evaluate gives {len(found)} figures, and the limit is "
                f"{metrics.MAX_NAMES}. Return averages over the labels."
            )
        return found

    def pooled(self, name: str, words: Sequence[int]) -> dict[str, float]:
        """The figures that the federation's total of a metric's states gives."""
        # A liar's share can make the states into anything.
        with suppress(Exception):
            metric, rest = copy.deepcopy(self._templates[name]), list(words)
            for key, state in _states(metric).items():
                each = metrics.WORDS if state.is_floating_point() else 1
                taken, rest = rest[: each * state.numel()], rest[each * state.numel() :]
                values = metrics.decode_all(taken) if each > 1 else taken
                setattr(metric, key, torch.tensor(values, dtype=state.dtype).view(state.shape))
            metric._computed, metric._update_count = None, 1
            return _figures(name, _computed(metric))
        return {}

    def _measure(self, name: str, result: Any, room: int) -> dict[str, Measurement]:
        higher = False if _LOWER.search(name) else True if _HIGHER.search(name) else None
        if _is_metric(result):
            higher = higher if result.higher_is_better is None else result.higher_is_better
            states = _states(result).values()
            words = [word for state in states for word in _encoded(state)]
            if 0 < len(words) <= room:
                if not all(state.isfinite().all() for state in states):
                    log.warning("%s is NaN or infinite here, so this site is left out of it", name)
                    words = [0] * len(words)
                self._templates[name] = copy.deepcopy(result).cpu()
                own = {}
                with suppress(Exception):  # One site may have too little data for it alone.
                    own = _figures(name, _computed(result))
                return {name: Measurement(words, own, states=True, higher_is_better=higher)}
            self.averaged[name] = "are too many" if words else "do not add up"
            result = _computed(result)
        return {
            key: Measurement(
                metrics.weighted(_rounded(value), self._weight),
                {key: value},
                higher_is_better=higher,
            )
            for key, value in _figures(name, result).items()
        }


def _rounded(value: float) -> float:
    """To `DIGITS`. An exact sum of fractions such as 7/13 could be split into its terms."""
    if not value or not math.isfinite(value):
        return value
    return round(value, max(0, DIGITS - 1 - math.floor(math.log10(abs(value)))))


def _words(found: Mapping[str, Measurement]) -> int:
    return sum(len(measurement.words) for measurement in found.values())


def _is_metric(result: Any) -> bool:
    return "torchmetrics" in sys.modules and isinstance(result, sys.modules["torchmetrics"].Metric)


def _states(metric: Any) -> dict[str, torch.Tensor]:
    """A metric's states, if all of them add up."""
    additive = all(
        getattr(f, "__name__", "") == "dim_zero_sum" for f in metric._reductions.values()
    )
    states = {key: getattr(metric, key) for key in sorted(metric._reductions)}
    return states if additive and all(map(torch.is_tensor, states.values())) else {}


def _encoded(state: torch.Tensor) -> list[int]:
    values = state.flatten().tolist()
    if state.is_floating_point():
        return [word for value in values for word in metrics.encode(value)]
    return list(map(int, values))


def _computed(metric: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Such as of a site that lacks a label.
        return metric.compute()


def _figures(name: str, result: Any) -> dict[str, float]:
    """One number, or one for each entry of a dict or an array."""
    if isinstance(result, Mapping):
        parts = (_figures(f"{name}/{key}", value) for key, value in result.items())
        return {key: value for part in parts for key, value in part.items()}
    try:
        values = torch.as_tensor(float("nan") if result is None else result, dtype=torch.float64)
    except TypeError, ValueError, RuntimeError:
        raise SetupError(
            f"the task's evaluate gives {name} as a {type(result).__name__}; return a number or a "
            "torchmetrics Metric"
        ) from None
    numbers = values.flatten().tolist()
    return {name if len(numbers) == 1 else f"{name}/{i}": n for i, n in enumerate(numbers)}
