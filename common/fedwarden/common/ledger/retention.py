"""Which certified models the clients keep."""

from dataclasses import dataclass, replace

RECENT_MODELS = 4  # Kept without gaps, so that a splice can go back a few rounds exactly.


@dataclass(frozen=True)
class CertifiedModel:
    """A model that the ledger names, and the round that produced it. Round 0 is the start.

    Attributes:
        audited: A majority's audit found it clean. The starting model counts as audited.
        undecided: It was audited, and there was no majority either way.
    """

    round: int
    digest: bytes
    audited: bool = False
    undecided: bool = False


class Lineage:
    """The working model, and the earlier ones that audits and repairs refer to.

    Attributes:
        models: Oldest first. The last is the working model.
        cohorts: For each round that the working model descends from, whose updates it summed.
        set_aside: Trained models that the run left behind although no majority had rejected them.
            Clients never delete these.
    """

    def __init__(self) -> None:
        self.models: list[CertifiedModel] = []
        self.cohorts: dict[int, tuple[str, ...]] = {}
        self.set_aside: list[CertifiedModel] = []

    @property
    def working(self) -> CertifiedModel:
        return self.models[-1]

    @property
    def last_audited(self) -> CertifiedModel:
        return next(model for model in reversed(self.models) if model.audited)

    def adopt(self, newest: CertifiedModel) -> None:
        """Make `newest` the working model, and thin out the older ones.

        A slow attack is in the recent models too, so older ones stay at exponential spacing.
        """
        self.models = models = [old for old in self.models if old.round < newest.round] + [newest]
        kept = {models[0], *models[-RECENT_MODELS:], self.last_audited}
        trained = models[1:]
        for group in (trained, [model for model in trained if model.audited]):
            # Ages fall into the bands 1, 2-3, 4-7 and so on. The oldest model of each band stays,
            # since it is the next to move into the band above.
            oldest = {(newest.round - model.round).bit_length(): model for model in reversed(group)}
            kept.update(oldest.values())
        self.models = [model for model in models if model in kept]

    def set_undecided(self, undecided: bool) -> None:
        """Record whether the working model's audit ended without a majority."""
        self.models[-1] = replace(self.working, undecided=undecided)

    def drop_after(self, round_number: int) -> list[CertifiedModel]:
        """Go back to the model of a round, and return the later ones."""
        dropped = [model for model in self.models if model.round > round_number]
        self.models = [model for model in self.models if model.round <= round_number]
        self.cohorts = {n: cohort for n, cohort in self.cohorts.items() if n <= round_number}
        return dropped
