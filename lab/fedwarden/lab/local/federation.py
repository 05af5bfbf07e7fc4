"""A whole federation in one process: the product's own machines, with queues for a network.

Signatures, masks and encryption are all real. Only time is simulated: it jumps to the next deadline
whenever nobody has anything to do.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Learner
from fedwarden.client.protocol.machine import Client
from fedwarden.client.protocol.store import ClientStore
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.steps import Step
from fedwarden.common.membership.kit import Kit
from fedwarden.common.protocol.effects import Effects, HangUp, SendDown, apply_effects
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.server.protocol.machine import Coordinator, Disconnected, Event, Received, Tick

COORDINATOR = "coordinator"


@dataclass
class MemoryStore:
    """What a party would keep on disk."""

    ledger: list[bytes] = field(default_factory=list)
    blobs: dict[str, bytes] = field(default_factory=dict)

    def append(self, height: int, certificate: bytes) -> None:
        assert height == len(self.ledger)
        self.ledger.append(certificate)

    def write(self, name: str, content: bytes, durable: bool) -> None:
        self.blobs[name] = content


class Federation:
    """Starts every party from its store, so that a copy of `stores` is a snapshot of the run.

    Args:
        kits: The clients' kits, by name.
    """

    def __init__(
        self,
        kits: Mapping[str, Kit],
        learners: Mapping[str, Learner],
        stores: dict[str, MemoryStore] | None = None,
    ) -> None:
        self.kits, self.learners = kits, learners
        self.stores = stores or {name: MemoryStore() for name in (COORDINATOR, *kits)}
        self.now = 0.0
        self.hurry = False  # Set to let the present wait run out before any more clients act.
        self.clients: dict[str, Client] = {}
        self.up: deque[Event] = deque()
        self.down: dict[str, deque[wire.Down]] = {}
        self.restart_coordinator()
        for name in learners:
            self.start(name)

    @property
    def history(self) -> History:
        return self.coordinator.history

    def model(self, name: str) -> Checkpoint:
        """The working model, as one client holds it."""
        return ClientStore(self.stores[name].blobs, self.history).model(self.history.model.digest)

    def restart_coordinator(self) -> None:
        """Lose whatever the coordinator has not stored, and every message under way."""
        store = self.stores[COORDINATOR]
        self.coordinator = Coordinator(self._chain(COORDINATOR), store.blobs, self.now)
        self.up = deque([Tick()])
        for name in self.clients:
            self.connect(name)

    def start(self, name: str) -> None:
        """Start a client, or restart it from what it has stored."""
        blobs = self.stores[name].blobs
        client = Client(self.kits[name].identity(), self._chain(name), blobs, self.learners[name])
        self.clients[name] = client
        self.perform(name, client.recover())
        self.connect(name)

    def connect(self, name: str) -> None:
        self.down[name] = deque()
        self.perform(name, self.clients[name].connect())

    def stop(self, name: str) -> None:
        del self.clients[name], self.down[name]
        self.up.append(Disconnected(name))

    def run(self, until: Callable[[], object] = lambda: False) -> None:
        """Run until the coordinator is done, or `until` holds."""
        while not self.coordinator.done and not until():
            self.step()

    def run_to_round(self, number: int) -> None:
        """Run until round `number` has been opened, and before anyone trains for it."""
        self.run(lambda: self.history.round >= number - 1 and self.history.step is Step.ROUND)

    def step(self) -> None:
        """Let the coordinator handle one event, or else one client catch up, or else time pass."""
        if self.up:
            self.perform(COORDINATOR, self.coordinator.handle(self.up.popleft(), self.now))
        elif self.hurry and self.coordinator.waiting:
            self.hurry = False
            self.pass_time(self.coordinator.waiting.until)
        elif name := next((name for name, inbox in self.down.items() if inbox), None):
            while self.down[name]:
                self.perform(name, self.clients[name].receive(self.down[name].popleft()))
            self.perform(name, self.clients[name].advance())
        else:
            assert math.isfinite(self.coordinator.wake_at), "the coordinator waits with no deadline"
            self.pass_time(self.coordinator.wake_at)

    def pass_time(self, until: float) -> None:
        self.now = until
        self.up.append(Tick())

    def perform(self, party: str, effects: Effects) -> None:
        for send in apply_effects(effects, self.stores[party]):
            if isinstance(send, SendDown):
                message = send.message
                if isinstance(message, str):
                    message = wire.Down.FromString(self.stores[party].blobs[message])
                for name in filter(self.down.__contains__, send.members):
                    self.send_down(name, message)
            elif isinstance(send, HangUp):
                self.hang_up(send.member)
            else:
                self.send_up(party, send.message)

    def hang_up(self, name: str) -> None:
        if name in self.clients:
            self.stop(name)

    def send_up(self, name: str, message: wire.Up) -> None:
        self.up.append(Received(name, message))

    def send_down(self, name: str, message: wire.Down) -> None:
        self.down[name].append(message)

    def _chain(self, party: str) -> Chain:
        return next(iter(self.kits.values())).chain(self.stores[party].ledger)
