"""The report's pictures, as data URIs."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedwarden.client.findings import CurvePoint, Trigger

BLUE, RED, GREY = "#1f5fa8", "#b3261e", "#6b7280"


def accuracy(points: Sequence[tuple[int, float]], incidents: Sequence[int]) -> str:
    """Accuracy by round, with a line at each incident."""
    figure, axes = _chart("Round", width=7.5)
    axes.plot(*zip(*points, strict=True), color=BLUE, marker=".", label="Accuracy")
    for index, round_number in enumerate(incidents):
        axes.axvline(round_number, color=RED, linestyle=":", label=None if index else "Incident")
    axes.legend(loc="lower right", frameon=False)
    return _uri(figure)


def splice_curve(points: Sequence[CurvePoint], chosen: int | None) -> str:
    """The recovered trigger's success and the accuracy at each cut over one base."""
    figure, axes = _chart(f"Layers kept from the suspect (the rest from round {points[0].base})", 5)
    cuts = [point.cut for point in points]
    axes.plot(cuts, [p.accuracy for p in points], color=BLUE, marker=".", label="Accuracy")
    axes.plot(cuts, [p.success for p in points], color=RED, marker=".", label="Trigger's success")
    if chosen is not None:
        axes.axvline(chosen, color=GREY, linestyle=":", label="Agreed cut")
    axes.legend(loc="center left", frameon=False)
    return _uri(figure)


def trigger(found: Trigger) -> str:
    """A trigger's mask, and its pattern where the mask lets it through. No data of the site's."""
    figure = Figure(figsize=(5, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    pattern = (found.pattern - found.pattern.min()) / (np.ptp(found.pattern) or 1)
    mask = found.mask / (found.mask.max() or 1)
    left.set_title("Where it acts")
    right.set_title("What it puts there")
    if mask.ndim == 1:
        left.bar(range(len(mask)), found.mask, color=RED)
        right.bar(range(len(mask)), found.mask * found.pattern, color=BLUE)
        return _uri(figure)
    shown = 0.5 + (pattern - 0.5) * mask
    colour = shown.ndim == 3 and len(shown) == 3
    left.imshow(_plane(found.mask), cmap="Reds", vmin=0)
    right.imshow(shown.transpose(1, 2, 0) if colour else _plane(shown), cmap="gray", vmin=0, vmax=1)
    for axes in (left, right):
        axes.set(xticks=[], yticks=[])
    return _uri(figure)


def _plane(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.reshape(-1, *array.shape[-2:]).mean(0))


def _chart(label: str, width: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=label, ylim=(-0.02, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _uri(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
