"""The shell around the client's machine: disk, sessions and reconnection."""

import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence

from fedwarden.client.protocol.interfaces import Learner
from fedwarden.client.protocol.machine import Client
from fedwarden.client.transport.link import Link, LinkError
from fedwarden.common.config.charter import Address, Charter
from fedwarden.common.errors import FedwardenError, HaltedError, UnreachableError
from fedwarden.common.ledger import wording
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.membership import tls
from fedwarden.common.membership.identity import Identity
from fedwarden.common.membership.kit import Kit
from fedwarden.common.monitoring.monitor import Monitor, Observer
from fedwarden.common.protocol.effects import Effects, SendUp, Store, apply_effects
from fedwarden.common.storage import disk
from fedwarden.proto.v1 import federation_pb2 as wire

log = logging.getLogger("fedwarden")
Machine = Callable[[Identity, Chain, Mapping[str, bytes], Learner], Client]
FIRST_RETRY, LONGEST_RETRY = 0.1, 5.0  # Seconds between tries, which double each time.
STEADY_SECONDS = 5  # A session that lasts this long resets the back-off.


def run(
    kit: Kit,
    learner: Learner,
    wait: float = 60,
    address: Address | None = None,
    observers: Sequence[Observer] = (),
    machine: Machine = Client,
) -> None:
    """Take part in the federation until its run is over.

    Args:
        wait: Seconds to keep trying for the first contact. After one, the client
            tries for as long as the charter lets a run pause.
        address: Where to dial, if not at the charter's address.

    Raises:
        UnreachableError: The coordinator, or the final model, stayed out of reach.
        HaltedError: The run halted.
    """
    identity = kit.identity()
    with (
        disk.open_store(kit.state) as store,
        Monitor(kit.state, chain := kit.chain(), observers) as monitor,
    ):
        client = machine(identity, chain, store.blobs, learner)
        list(apply_effects(client.recover(), store))
        _Sessions(kit, client, store, monitor, wait).run(address)
    if reason := wording.halt_reason(client.history):
        raise HaltedError(f"the run halted: {reason}")
    if not client.complete:
        raise UnreachableError(
            "the run finished, but no other member passed on the final model; copy the "
            "state/vault/model-* files from another client's kit"
        )
    if caveat := wording.caveat(client.history, client.history.model):
        log.warning("%s", caveat)
    log.info("run finished; `fedwarden export %s model.safetensors` writes the model", kit.path)


class _Sessions:
    """Opens one session after another, backing off while the coordinator is away."""

    def __init__(
        self, kit: Kit, client: Client, store: Store, monitor: Monitor, wait: float
    ) -> None:
        self._kit, self._client, self._store, self._monitor = kit, client, store, monitor
        self._patience, self._retry, self._complaint = wait, FIRST_RETRY, ""
        self._lost_at: float | None = None
        self._told_of_admission = False

    @property
    def _charter(self) -> Charter:
        return max(self._kit.charter, self._client.history.charter, key=lambda c: c.version)

    @property
    def _over(self) -> bool:
        """A newer charter in the kit may extend a run that has ended."""
        client = self._client
        current = client.history.charter.version >= self._kit.charter.version
        return client.dismissed or (client.complete and current)

    def run(self, address: Address | None) -> None:
        if warning := tls.expiry_warning(self._kit.certificate(), "this kit"):
            log.warning("%s", warning)
        while not self._over:
            self._kit.certificate()  # It may have expired, or been renewed, since the last try.
            target, opened_at = address or self._charter.coordinator, time.monotonic()
            link = Link(self._kit, target, self._waiting)
            try:
                self._session(link)
            except LinkError as error:
                if time.monotonic() - opened_at > STEADY_SECONDS and not self._lost_at:
                    self._retry = FIRST_RETRY
                self._back_off(f"cannot reach the coordinator at {target}: {error}.")
            except FedwardenError:
                link.send(wire.Up(leave=wire.Leave()))  # So that nobody waits for this client.
                link.close(flush_seconds=2)
                raise
            finally:
                link.close()

    def _session(self, link: Link) -> None:
        def perform(effects: Effects) -> None:
            for send in apply_effects(effects, self._store):
                assert isinstance(send, SendUp)
                link.send(send.message)
            self._monitor.follow()

        client = self._client
        perform(client.connect())
        while True:
            for message in link.receive():
                self._heard()
                perform(client.receive(message))
                if client.convicted:
                    raise HaltedError(
                        "an inspection has convicted this site, so the run goes on without it. If "
                        "its software or host was at fault, the admin can admit it with new keys."
                    )
                if client.dismissed:
                    return
            perform(client.advance())

    def _heard(self) -> None:
        if self._complaint:
            log.info("reached the coordinator")
        self._complaint, self._lost_at = "", None
        self._patience = self._charter.deadlines.pause

    def _waiting(self, notice: wire.Waiting) -> None:
        """Show a notice. It is the coordinator's word alone, so only known names are repeated."""
        self._heard()
        notice.phase = "".join(filter(str.isalpha, notice.phase[:20]))
        notice.members[:] = [n for n in (*self._charter.roster, "admin") if n in notice.members]
        notice.hung[:] = [name for name in self._charter.roster if name in notice.hung]
        self._monitor.waiting(notice)
        if notice.notable:
            log.info("%s", wording.awaited(notice, self._client.history))
        elif notice.phase == "admission" and not self._told_of_admission:
            self._told_of_admission = True
            log.info("waiting for the members to certify the charter that admits this client")

    def _back_off(self, problem: str) -> None:
        if self._over:
            return
        self._lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - self._lost_at >= self._patience:
            raise UnreachableError(
                f"{problem} Gave up after {self._patience:g} s. Run `fedwarden doctor "
                f"{self._kit.path}` to find the cause, or the same command to try again."
            )
        if problem != self._complaint:
            log.warning("%s Trying again for up to %g s.", problem, self._patience)
        time.sleep(self._retry * random.uniform(0.5, 1))
        self._retry, self._complaint = min(2 * self._retry, LONGEST_RETRY), problem
