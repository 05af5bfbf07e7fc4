"""The settings that every party must agree on. docs/charter.md describes each one."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Profile = Literal["default", "paper", "off"]


class Table(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Run(Table):
    """How long the run is, and who takes part in a round."""

    rounds: Count = 30
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    cohort: Annotated[int, Field(ge=0)] = 0  # 0 invites everyone
    min_cohort: Annotated[int, Field(ge=3)] = 3
    max_weight: Count = 1_000_000
    max_failures: Count = 8
    server_rate: Positive = 1.0


class Training(Table):
    """The default local loop: SGD on cross-entropy."""

    epochs: Count = 1
    batch_size: Count = 32
    learning_rate: Positive = 0.01
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    precision: Literal["float32", "bfloat16"] = "float32"


class Deadlines(Table):
    """Seconds that the coordinator waits. A phase ends sooner once everyone has answered."""

    join: Positive = 60
    reconnect: Positive = 30
    train: Positive = 4 * 3600
    exchange: Positive = 1800
    audit: Positive = 3600
    linger: Positive = 10
    pause: Positive = 24 * 3600


class Paper(Table):
    """MPS as published. The paper fixes the first two; it leaves the rest open."""

    radius: Annotated[float, Field(ge=0)] = 0  # 0 takes the paper's radius for the head's width
    index_threshold: Positive = 3.5
    min_neighbours: Count = 2
    steps: Count = 50
    learning_rate: Positive = 0.3
    mask_weight: Annotated[float, Field(ge=0)] = 0.02
    activation_weight: Annotated[float, Field(ge=0)] = 0.001
    mask_start: float = 1.0  # A logit. Algorithm 1's empty mask, about -3, finds fewer triggers.
    bounded_pattern: bool = True


class Defence(Table):
    """Which detector runs, and its thresholds."""

    profile: Profile = "default"
    audit: bool = True
    audit_every: Annotated[int, Field(ge=0)] = 10  # 0 schedules none
    step_ratio: Annotated[float, Field(gt=1)] = 2.0
    evidence: Positive = 0.65
    paper: Paper = Paper()

    @property
    def audits(self) -> bool:
        return self.audit and self.profile != "off"
