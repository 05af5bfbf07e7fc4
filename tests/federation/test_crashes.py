"""Seeded schedules that crash parties between any two effects, and repeat messages."""

import copy
import random

import pytest

from fedwarden.common.ledger.steps import Step
from fedwarden.lab.local.federation import COORDINATOR, Federation
from fedwarden.proto.v1 import ledger_pb2 as pb
from support.scripted import LABEL, federate, outcomes


class CrashError(Exception):
    pass


class Unreliable(Federation):
    """Everyone comes back before any deadline, so the run must end as an undisturbed one does."""

    rng = None
    crashes = 25

    def __init__(self, *arguments):
        self.signed = {}
        super().__init__(*arguments)

    def perform(self, party, effects):
        def interrupted():
            for effect in effects:
                if self.rng and self.crashes and self.rng.random() < 0.02:
                    self.crashes -= 1
                    raise CrashError(party)
                yield effect

        super().perform(party, interrupted())

    def send_up(self, name, message):
        if message.HasField("statement"):
            says = pb.Statement.FromString(message.statement.body)
            slot = name, says.parent, says.WhichOneof("kind")
            assert self.signed.setdefault(slot, says) == says, f"{name} signed twice"
        for _ in range(self.rng.choice([1, 1, 1, 2]) if self.rng else 1):
            super().send_up(name, copy.deepcopy(message))

    def send_down(self, name, message):
        for _ in range(self.rng.choice([1, 1, 1, 2]) if self.rng else 1):
            super().send_down(name, message)

    def step(self):
        order = self.rng.sample(list(self.down), len(self.down))
        self.down = {name: self.down[name] for name in order}
        try:
            super().step()
        except CrashError as crash:
            rng, self.rng = self.rng, None
            (party,) = crash.args
            self.restart_coordinator() if party == COORDINATOR else self.start(party)
            self.rng = rng


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=pytest.mark.long if n >= 10 else ()) for n in range(30)]
)
def test_crashes_anywhere_give_the_model_of_an_undisturbed_run(kits, seed):
    made = kits(run={"rounds": 4, "cohort": 4})
    calm = federate(made, {"attacks": {3}})
    calm.run()
    stormy = federate(made, {"attacks": {3}}, kind=Unreliable)
    stormy.rng = random.Random(seed)
    stormy.run()
    assert stormy.crashes < 20
    assert stormy.history.step is Step.FINISHED
    assert outcomes(stormy.history) == [(3, (LABEL,), "repaired")]
    assert stormy.history.model == calm.history.model
    assert all(client.complete for client in stormy.clients.values())
