"""The settings that every party must agree on. docs/charter.md describes each one."""

import math
import unicodedata
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from fedwarden.common.config.policies import POLICIES, Policy, profile_names

Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
Guard = Literal["size", "peaks", "collusion"]
ADAM_RATE = 0.001  # Adam's steps do not shrink with the gradient, so it needs a lower default.


def _known_profile(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"the profile should be {profile_names()}")
    return name


Profile = Annotated[str, AfterValidator(_known_profile)]


class Table(BaseModel):
    """A TOML table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Run(Table):
    """How long the run is, and who takes part in a round."""

    rounds: Count = 30
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    cohort: Annotated[int, Field(ge=0)] = 0  # 0 invites everyone
    min_cohort: Annotated[int, Field(ge=3)] = 3
    absences: Literal["wait", "skip"] = "wait"
    dishonest: Annotated[int, Field(ge=-1)] = -1  # -1 allows for any minority
    claim_ratio: Annotated[float, Field(ge=0)] = 4.0  # 0 vouches for every claim
    max_weight: Annotated[int, Field(ge=0)] = 0  # 0 sets no limit
    max_failures: Count = 8
    server_rate: Positive = 1.0
    server_momentum: Momentum = 0.0
    weights: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""  # A file's SHA-256.

    @property
    def waits(self) -> bool:
        return self.absences == "wait"


class Training(Table):
    """The default local loop."""

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    epochs: Count = 1
    steps: Annotated[int, Field(ge=0, le=2**31)] = 0  # 0 trains for `epochs`
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: Annotated[int, Field(ge=0)] = 0
    batch_size: Count = 32
    learning_rate: Positive = 0.01
    momentum: Momentum = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    proximal: Annotated[float, Field(ge=0)] = 0.0  # FedProx's mu. It applies to own loops too.
    precision: Literal["float32", "bfloat16"] = "float32"

    @model_validator(mode="before")
    @classmethod
    def _rate_for_adam(cls, table: Any) -> Any:
        adam = isinstance(table, dict) and table.get("optimizer") in ("adam", "adamw")
        return {"learning_rate": ADAM_RATE} | table if adam else table

    def in_round(self, number: int, rounds: int) -> Self:
        """With the learning rate that the schedule gives a round. None has a rate of zero."""
        done = max(0, number - 1 - self.warmup) / max(1, rounds - self.warmup)
        decay = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        factor = min(1, number / (self.warmup + 1)) * decay[self.schedule]
        return self.model_copy(update={"learning_rate": self.learning_rate * factor})


class Images(Table):
    """A task with no code: a torchvision classifier on each site's image folder."""

    model: str = ""
    labels: tuple[str, ...] = ()
    size: Annotated[int, Field(ge=8, le=2048)] = 64
    window: tuple[
        float, ...
    ] = ()  # The levels of a 16-bit or float image that are black and white.

    @model_validator(mode="after")
    def _labelled(self) -> Self:
        if self.model and len({fold(label) for label in self.labels}) < max(2, len(self.labels)):
            raise ValueError("a model needs two or more different labels, as in --labels cat,dog")
        if self.window and not (len(self.window) == 2 and self.window[0] < self.window[1]):
            raise ValueError("window must be a low and a high level, as in [0, 4095]")
        return self


def fold(label: str) -> str:
    """A label as it is compared with folder names, whose case and accents vary by system."""
    return unicodedata.normalize("NFC", label.strip()).casefold()


class Screening(Table):
    """Whether clients see a sample of each update, and which rule they run on it."""

    rule: Literal["off", "alignins", "scope", "multi_krum", "custom"] = "off"
    when: Literal["always", "after_backdoor"] = "always"
    budget: Annotated[float, Field(ge=0.001, le=0.5)] = 0.05
    hardened: bool = True
    guards: tuple[Guard, ...] = get_args(Guard)


class Deadlines(Table):
    """Seconds that the coordinator waits. A phase ends sooner once everyone has answered."""

    join: Positive = 60
    reconnect: Positive = 30
    train: Positive = 4 * 3600
    straggler: Positive = 120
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
    def policy(self) -> Policy:
        return POLICIES[self.profile]

    @property
    def audits(self) -> bool:
        return self.audit and self.policy.checks
