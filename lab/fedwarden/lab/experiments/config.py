"""An experiment file. docs/lab.md describes each setting."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedwarden.common.config.settings import (
    Count,
    Defence,
    Paper,
    Positive,
    Profile,
    Screening,
    Table,
    Training,
)
from fedwarden.lab.attacks.attacker import Attack
from fedwarden.lab.datasets import DataName
from fedwarden.lab.models import ModelName

Index = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class Data(Table):
    name: DataName = "bundled"
    root: Path = Path("data")
    size: Count = 32
    samples: Count | None = None
    test_samples: Count | None = None
    dirichlet: Positive | None = None
    flip: bool = False
    odd_site: Literal["none", "one_label", "tiny", "new_label"] = "none"


class Model(Table):
    name: ModelName = "paper"
    width: Annotated[float, Field(ge=1 / 64)] = 0.125
    one_logit: bool = False
    weighted: bool = False


class Members(Table):
    clients: Annotated[int, Field(ge=3)] = 10
    cohort: Index = 5
    rounds: Count = 20


class Baseline(Paper):
    """A `[shadows.NAME]` table: another detector, shown the same models as the default profile."""

    detector: Literal["paper", "neural_cleanse"] = "paper"
    voters: Count | None = None
    trials: Count | None = None


class Arm(Screening):
    """One way of screening a whole run.

    Attributes:
        view: What the rule sees: the product's "encrypted" rounds, the same "sample" without the
            encryption, or "whole" updates in the clear. "honest" leaves the attackers out instead.
        attacks: Those that it is tried against, "none" among them; all if empty.
    """

    rule: Literal["off", "alignins", "scope", "multi_krum", "median_clip"] = "off"  # type: ignore[assignment]
    view: Literal["encrypted", "sample", "whole", "honest"] = "whole"
    attacks: tuple[Name, ...] = ()

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.view in ("encrypted", "sample") and self.rule in ("off", "median_clip"):
            raise ValueError(f'the rule "{self.rule}" needs view = "whole"')
        return self

    @property
    def settings(self) -> Screening:
        return Screening(**self.model_dump(exclude={"view", "attacks"}))


class Experiment(Table):
    format: Literal[1] = 1
    seeds: Annotated[tuple[Index, ...], Field(min_length=1)] = (0,)
    targets: Annotated[tuple[Index, ...], Field(min_length=1)] = (4,)
    repeats: Count = 1
    independent: bool = False
    profiles: Annotated[tuple[Profile, ...], Field(min_length=1)] = ("default", "off")
    data: Data = Data()
    model: Model = Model()
    federation: Members = Members()
    training: Training = Training()
    defence: Defence = Defence()
    attacks: dict[Name, Attack] = Field(default_factory=dict)
    shadows: dict[Name, Baseline] = Field(default_factory=dict)
    arms: dict[Name, Arm] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _feasible(self) -> Self:
        members = self.federation
        for name, attack in self.attacks.items():
            if attack.start > members.rounds:
                raise ValueError(f"the attack {name} starts after the last round")
            if 2 * (attack.attackers + attack.liars) >= members.clients:
                raise ValueError(f"the attack {name} needs fewer than half the clients to be bad")
            if attack.attackers > (members.cohort or members.clients):
                raise ValueError(f"the attack {name} has more attackers than a cohort holds")
            if (attack.identical or attack.packed) and not self.arms:
                raise ValueError(f"the attack {name} is aimed at screening, and needs [arms]")
        for name, arm in self.arms.items():
            if unknown := set(arm.attacks) - {"none", *self.attacks}:
                raise ValueError(f"the arm {name} names the unknown attack {unknown.pop()}")
        if self.data.odd_site == "new_label" and (self.attacks or self.arms):
            raise ValueError("a site that brings a new label is for clean runs only")
        if self.arms and members.cohort:
            raise ValueError("arms invite every client to every round; set federation.cohort = 0")
        return self

    def training_key(self, seed: int) -> str:
        """A name for all that honest training depends on."""
        data = self.data.model_dump(exclude={"test_samples"})
        return key(data, self.model, self.training, self.federation.clients, seed)

    def run_folder(self, seed: int, profile: Profile) -> Path:
        """Where in the cache the kits and snapshots of a clean run lie."""
        defence = self.defence if profile != "off" else None
        return Path("runs", key(self.training_key(seed), self.federation, profile, defence))


def key(*parts: object) -> str:
    """A name for cached work that changes with the release, and with any of its inputs."""
    return hashlib.sha256(repr((version("fedwarden"), parts)).encode()).hexdigest()[:20]
