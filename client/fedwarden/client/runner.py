"""The shell around the client's machine: disk, sessions and reconnection."""

import logging
import random
import time
from collections.abc import Callable, Mapping

from fedwarden.client.link import Link, LinkError
from fedwarden.client.machine import Client
from fedwarden.client.ports import Learner
from fedwarden.common import storage
from fedwarden.common.effects import Effects, SendUp
from fedwarden.common.errors import FedwardenError, HaltedError, UnreachableError
from fedwarden.common.identity import Identity
from fedwarden.common.kit import Kit
from fedwarden.common.ledger.chain import Chain
from fedwarden.proto.v1 import federation_pb2 as wire

log = logging.getLogger("fedwarden")
Machine = Callable[[Identity, Chain, Mapping[str, bytes], Learner], Client]
FIRST_RETRY, LONGEST_RETRY = 0.1, 5.0


def run(kit: Kit, learner: Learner, wait: float = 60, machine: Machine = Client) -> None:
    """Take part in the federation until its run is over.

    Args:
        wait: Seconds to keep trying for the first contact. After one, the client tries for as
            long as the charter lets a run pause.

    Raises:
        UnreachableError: The coordinator, or the final model, stayed out of reach.
        HaltedError: The run halted.
    """
    identity = kit.identity()
    with storage.open_store(kit.state) as store:
        chain = kit.chain()
        client = machine(identity, chain, store.vault, learner)
        list(storage.perform(client.recover(), store))
        _Sessions(kit, client, store, wait).run()
    if reason := client.history.halt_reason:
        raise HaltedError(f"the run halted: {reason}")
    if not client.complete:
        raise UnreachableError(
            "the run finished, but no other member passed on the final model; copy the "
            "state/vault/model-* files from another client's kit"
        )
    log.info("run finished; `fedwarden export %s model.safetensors` writes the model", kit.path)


class _Sessions:
    """Opens one session after another, backing off while the coordinator is away."""

    def __init__(self, kit: Kit, client: Client, store: storage.Store, wait: float) -> None:
        self._kit, self._client, self._store, self._patience = kit, client, store, wait
        self._retry, self._complaint = FIRST_RETRY, ""
        self._lost_at: float | None = None

    def run(self) -> None:
        while not (self._client.complete or self._client.dismissed):
            link = Link(self._kit)
            try:
                self._session(link)
            except LinkError as error:
                self._back_off(str(error))
            except FedwardenError:
                link.send(wire.Up(leave=wire.Leave()))  # So that nobody waits for this client.
                link.close(flush_seconds=2)
                raise
            finally:
                link.close()

    def _session(self, link: Link) -> None:
        def perform(effects: Effects) -> None:
            for send in storage.perform(effects, self._store):
                assert isinstance(send, SendUp)
                link.send(send.message)

        client = self._client
        perform(client.connect())
        while True:
            for message in link.receive():
                if self._complaint:
                    log.info("reached the coordinator")
                self._retry, self._complaint, self._lost_at = FIRST_RETRY, "", None
                self._patience = self._kit.charter.deadlines.pause
                perform(client.receive(message))
                if client.dismissed:
                    return
            perform(client.advance())

    def _back_off(self, cause: str) -> None:
        if self._client.complete:
            return
        problem = f"cannot reach the coordinator at {self._kit.charter.coordinator}: {cause}."
        self._lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - self._lost_at >= self._patience:
            raise UnreachableError(
                f"{problem} Gave up after {self._patience:g} s; run the same command to try again."
            )
        if problem != self._complaint:
            log.warning("%s Trying again for up to %g s.", problem, self._patience)
        time.sleep(self._retry * random.uniform(0.5, 1))
        self._retry, self._complaint = min(2 * self._retry, LONGEST_RETRY), problem
