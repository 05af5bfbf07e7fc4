"""How well a model does, as totals that can be added up across batches and sites."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quality:
    """A model's results on some of this site's data. A part of an example can be right."""

    correct: float = 0
    examples: float = 0
    loss: float = 0.0  # Summed over the examples.

    def __add__(self, other: Quality) -> Quality:
        return Quality(
            self.correct + other.correct, self.examples + other.examples, self.loss + other.loss
        )

    def with_loss(self, mean: float) -> Quality:
        return Quality(self.correct, self.examples, mean * self.examples)


@dataclass(frozen=True)
class Measurement:
    """One metric at this site.

    Attributes:
        words: Its share in the pooled figure, which `common/ledger/metrics.py` encodes.
        own: This site's own figures, by name. A metric can have one for each label.
        states: The words are the states of a torchmetrics metric, and not a weighted value.
        higher_is_better: None if that is not known.
    """

    words: list[int]
    own: dict[str, float] = field(default_factory=dict)
    states: bool = False
    training_data: bool = False
    higher_is_better: bool | None = None
