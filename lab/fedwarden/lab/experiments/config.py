"""An experiment file. docs/lab.md describes each setting."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedwarden.common.settings import Count, Defence, Paper, Positive, Profile, Table, Training
from fedwarden.lab.attacks import Attack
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


class Model(Table):
    name: ModelName = "paper"
    width: Annotated[float, Field(ge=1 / 64)] = 0.125


class Members(Table):
    clients: Annotated[int, Field(ge=3)] = 10
    cohort: Index = 5
    rounds: Count = 20


class Shadow(Paper):
    """Another detector, shown the same models as the default profile."""

    detector: Literal["paper", "neural_cleanse"] = "paper"
    voters: Count | None = None
    trials: Count | None = None


class Experiment(Table):
    format: Literal[1] = 1
    seeds: Annotated[tuple[Index, ...], Field(min_length=1)] = (0,)
    targets: Annotated[tuple[Index, ...], Field(min_length=1)] = (4,)
    repeats: Count = 1
    profiles: Annotated[tuple[Profile, ...], Field(min_length=1)] = ("default", "off")
    data: Data = Data()
    model: Model = Model()
    federation: Members = Members()
    training: Training = Training()
    defence: Defence = Defence()
    attacks: dict[Name, Attack] = Field(default_factory=dict)
    shadows: dict[Name, Shadow] = Field(default_factory=dict)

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
    """A name for cached work that changes whenever any of its inputs does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
