"""How well a model does, as counts that can be added up across sites."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quality:
    """A model's results on some of this site's data."""

    correct: int = 0
    examples: int = 0
    loss: float = 0.0  # Summed over the examples.
