"""The report's pictures, as data URIs."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedwarden.client.defence.findings import CurvePoint, Trigger

BLUE, RED, GREY = "#1f5fa8", "#b3261e", "#6b7280"


def by_round(
    pooled: Mapping[int, float], own: Mapping[int, float], incidents: Sequence[int]
) -> str:
    """One metric by round, with a line at each incident."""
    figure, axes = _chart("Round", percent=False)
    axes.plot(list(pooled), list(pooled.values()), color=BLUE, marker=".", label="Pooled")
    if own:
        axes.plot(list(own), list(own.values()), color=GREY, linestyle="--", label="This site")
    for index, round_number in enumerate(incidents):
        axes.axvline(round_number, color=RED, linestyle=":", label=None if index else "Incident")
    axes.legend(loc="best", frameon=False)
    return _uri(figure)


def splice_curve(points: Sequence[CurvePoint], chosen: int | None) -> str:
    """The recovered trigger's success and the accuracy at each cut over one base."""
    figure, axes = _chart(f"Layers kept from the suspect (the rest from round {points[0].base})")
    cuts = [point.cut for point in points]
    axes.plot(cuts, [p.accuracy for p in points], color=BLUE, marker=".", label="Accuracy")
    axes.plot(cuts, [p.success for p in points], color=RED, marker=".", label="Trigger's success")
    if chosen is not None:
        axes.axvline(chosen, color=GREY, linestyle=":", label="Agreed cut")
    axes.legend(loc="center left", edgecolor="none", framealpha=1)
    return _uri(figure)


def trigger(found: Trigger) -> str:
    """A trigger's mask, and its pattern where the mask lets it through. No data of the site's."""
    figure = Figure(figsize=(5, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    mask = found.mask / (found.mask.max() or 1)
    left.set_title("Where it acts")
    right.set_title("What it puts there")
    if mask.ndim == 1:
        left.bar(range(len(mask)), found.mask, color=RED)
        right.bar(range(len(mask)), found.mask * found.pattern, color=BLUE)
        return _uri(figure)
    left.imshow(_plane(found.mask), cmap="Reds", vmin=0)
    left.set(xticks=[], yticks=[])
    _picture(right, 0.5 + (_levels(found.pattern) - 0.5) * mask)
    return _uri(figure)


def stamped(found: Trigger, inputs: np.ndarray) -> str:
    """Some of the site's own inputs, above the same with the trigger on them."""
    figure = Figure(figsize=(1.3 * len(inputs), 2.9), layout="constrained")
    grid = figure.subplots(2, len(inputs), squeeze=False)
    rows = _levels(np.stack([inputs, inputs + found.mask * (found.pattern - inputs)]))
    for axes, values in zip(grid.flat, rows.reshape(-1, *inputs.shape[1:]), strict=True):
        _picture(axes, np.atleast_2d(values))
    return _uri(figure)


def _levels(array: np.ndarray) -> np.ndarray:
    return np.asarray((array - array.min()) / (np.ptp(array) or 1))


def _picture(axes: Axes, levels: np.ndarray) -> None:
    colour = levels.ndim == 3 and len(levels) == 3
    axes.imshow(levels.transpose(1, 2, 0) if colour else _plane(levels), "gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])


def _plane(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.reshape(-1, *array.shape[-2:]).mean(0))


def _chart(label: str, *, percent: bool = True) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if percent:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
