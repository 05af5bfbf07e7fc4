"""What one trial measured. These are the rows of `results.json`."""

from typing import Literal

from pydantic import BaseModel

from fedwarden.client.defence.findings import Score
from fedwarden.common.config.settings import Profile


class Spec(BaseModel, frozen=True):
    """Which trial. One with no attack is a clean run."""

    seed: int
    profile: Profile
    attack: str | None = None
    target: int = 0
    repeat: int = 0

    def __str__(self) -> str:
        attack = f"{self.attack}-label{self.target}-repeat{self.repeat}" if self.attack else "clean"
        return f"{attack}-seed{self.seed}-{self.profile}"


class Verdict(BaseModel):
    """What a majority made of one model. A verdict short of a majority is "inconclusive"."""

    round: int
    verdict: str
    labels: list[int] = []


class BaselineResult(BaseModel):
    """Another detector on the same models.

    Attributes:
        alarms: The rounds in which its scan fired.
        scores: One client's scores in the first audit.
        repaired_success: The true trigger's success after this detector's own splice.
    """

    alarms: list[int] = []
    audits: list[Verdict] = []
    scores: list[Score] = []
    repaired_success: float | None = None


class CutResult(BaseModel):
    """One splice of the first suspect, scored with the true trigger on the test images."""

    cut: int
    success: float
    accuracy: float


class Result(BaseModel):
    """One trial.

    Attributes:
        scans, audits: The federation's verdicts, from the attack's first round on.
        accuracy, success: Of the released model, on test images and with the true trigger.
        clean_accuracy, clean_success: The same for the model of the clean run.
        accuracy_before: Of the model that was attacked.
        scores: One honest client's scores in the first audit.
        weight_change: The paper's scan statistic in the first round of the attack.
    """

    format: Literal[1] = 1
    spec: Spec
    state: str
    scans: list[Verdict]
    audits: list[Verdict]
    outcomes: list[str]
    suspects: list[str]
    attackers: list[str] = []
    accuracy_by_round: dict[int, float]
    accuracy: float
    success: float | None = None
    clean_accuracy: float | None = None
    clean_success: float | None = None
    accuracy_before: float | None = None
    scores: list[Score] = []
    weight_change: list[float] = []
    curve: list[CutResult] = []
    shadows: dict[str, BaselineResult] = {}
    seconds: float
