"""Rules that screen a round's updates: plain functions on NumPy arrays. See docs/screening.md."""

from fedwarden.common.screening.published import alignins, median_clip, multi_krum, scope
from fedwarden.common.screening.result import Rule, Screened

__all__ = ["Rule", "Screened", "alignins", "median_clip", "multi_krum", "scope"]
