"""Training that anyone can repeat. That suits the lab's public data, and no real site's."""

from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from fedwarden.client.learner import TorchLearner
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.training.seeds import seeded
from fedwarden.lab.attacks.attacker import Attacker


class RepeatableLearner(TorchLearner):
    """The product's learner, with random numbers that follow from the charter's seed."""

    def poisoned(
        self, attacker: Attacker, model: Checkpoint, round_number: int, *salt: int
    ) -> NDArray[np.float32]:
        """The update that `attacker` would send from this site."""
        with self._training(model, "attack", round_number, *salt):
            attacker.train(self.task.model, round_number)
            return self.adapter.change_since(model)

    def _random(self, model: Checkpoint, *occasion: object) -> AbstractContextManager[None]:
        return seeded(self.device, self._charter.run.seed, self.name, *occasion)
