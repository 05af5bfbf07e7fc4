"""The data, model and kits of one seed of an experiment."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from filelock import FileLock
from torch import nn

from fedwarden.client import Task
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.adapter import state_dict
from fedwarden.common.config.settings import Profile, Screening
from fedwarden.common.errors import SetupError
from fedwarden.common.membership import founding
from fedwarden.common.membership.kit import Kit
from fedwarden.lab import datasets, models
from fedwarden.lab.attacks.attacker import Attack
from fedwarden.lab.attacks.triggers import Backdoor
from fedwarden.lab.datasets import Examples
from fedwarden.lab.experiments.config import Data, Experiment, key


@lru_cache(maxsize=1)
def _load(data: Data) -> tuple[Examples, Examples]:
    train, test = datasets.load(data.name, data.root, data.size)
    shuffle = torch.Generator().manual_seed(0)  # A folder's images come sorted by label.
    return (
        train.subset(torch.randperm(len(train), generator=shuffle)[: data.samples]),
        test.subset(torch.randperm(len(test), generator=shuffle)[: data.test_samples]),
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Run a trial without its parties' logs, and on one thread so that its results repeat."""
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    log = logging.getLogger("fedwarden")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


class Setup:
    """Everything that a seed fixes."""

    def __init__(
        self, experiment: Experiment, seed: int, cache: Path, device: torch.device
    ) -> None:
        self.experiment, self.seed, self.cache, self.device = experiment, seed, cache, device
        data, clients = experiment.data, experiment.federation.clients
        train, self.test = _load(data)
        self.labels = int(train.labels.max()) + 1
        shares = datasets.split(train, clients, seed, data.dirichlet)
        shares = datasets.with_odd_site(shares, data.odd_site, self.labels - 1)
        counts = train.labels.flatten().bincount()
        self._weights = counts.max() / counts if experiment.model.weighted else None
        self.shares = {f"c{n}": replace(share, flip=data.flip) for n, share in enumerate(shares)}
        self._scorer = self.make_model().to(device)

    def make_model(self) -> nn.Module:
        model, shape = self.experiment.model, tuple(self.test.values.shape[1:])
        built = models.build(model.name, shape, 1 if model.one_logit else self.labels, model.width)
        return built.to(memory_format=torch.channels_last)

    def make_task(self, name: str) -> Task:
        def weighted(model: nn.Module, batch: object) -> torch.Tensor:
            return models.loss_of(model, self._weights)(batch)

        loss = None if self._weights is None else weighted
        return Task(model=self.make_model(), data=self.shares[name], loss=loss)

    def module(self, checkpoint: Checkpoint) -> nn.Module:
        """`checkpoint` as a module, valid until the next call."""
        self._scorer.load_state_dict(state_dict(checkpoint))
        return self._scorer

    def backdoor(self, attack: Attack, target: int) -> Backdoor:
        if target >= self.labels:
            raise SetupError(f"the target {target} is not one of the {self.labels} labels")
        return attack.backdoor(target, self.labels)

    def kits(self, profile: Profile, screening: Screening | None = None) -> dict[str, Kit]:
        experiment, members = self.experiment, self.experiment.federation
        name = f"kits-{key(screening)}" if screening else "kits"
        folder = self.cache / experiment.run_folder(self.seed, profile) / name
        tables = {
            "run": {
                "rounds": members.rounds,
                "cohort": members.cohort,
                "seed": self.seed,
                "claim_ratio": 0,
                "absences": "skip" if experiment.data.odd_site == "new_label" else "wait",
            },
            "training": experiment.training.model_dump(),
            "defence": experiment.defence.model_dump() | {"profile": profile},
            "screening": screening or Screening(),
        }
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                draft = folder.with_name(f"draft-{secrets.token_hex(8)}")
                founding.found(draft, list(self.shares), tables)
                draft.rename(folder)
        return {name: Kit.open(folder / name, "client") for name in self.shares}
