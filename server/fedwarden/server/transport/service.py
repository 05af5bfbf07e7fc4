"""The gRPC shell around the coordinator's machine: sessions, disk and clock."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2_grpc

from fedwarden.common.errors import HaltedError, SetupError
from fedwarden.common.ledger import wording
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.membership import tls
from fedwarden.common.membership.kit import Kit
from fedwarden.common.monitoring.monitor import Monitor, Observer
from fedwarden.common.protocol.effects import HangUp, SendDown, SendUp, Store, apply_effects
from fedwarden.common.protocol.transport import HEARTBEAT_SECONDS, SERVER_OPTIONS
from fedwarden.common.storage import disk
from fedwarden.common.storage.blobs import BlobStore
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc
from fedwarden.server.protocol.machine import (
    Amended,
    Coordinator,
    Disconnected,
    Event,
    Received,
    Tick,
)
from fedwarden.server.transport.access_control import AccessControl, RefusedError

log = logging.getLogger("fedwarden")
Context = grpc.aio.ServicerContext[Any, Any]
Machine = Callable[[Chain, BlobStore, float], Coordinator]
# A member that leaves this many steps unread is cut off; it catches up when it reconnects.
MAX_STEPS_BEHIND = 8
FLUSH_SECONDS = 5  # For the last messages to leave once the run is over.
HELLO_SECONDS = 30  # For a caller's first message.
GLANCE_SECONDS = 0.5  # How often the kit is checked for a bulletin, and the wait shown.


@dataclass(eq=False)
class _Session:
    """One member's stream. Its outbox shares each broadcast with the other sessions."""

    member: str
    outbox: asyncio.Queue[wire.Down | str | None] = field(default_factory=asyncio.Queue)
    steps_unread: int = 0

    def send(self, message: wire.Down | str) -> None:
        self.steps_unread += _ends_step(message)
        self.outbox.put_nowait(message)
        if self.steps_unread > MAX_STEPS_BEHIND:
            self.cut()

    def cut(self) -> None:
        while not self.outbox.empty():
            self.outbox.get_nowait()
        self.outbox.put_nowait(None)


def _ends_step(message: wire.Down | str) -> bool:
    return isinstance(message, wire.Down) and message.HasField("proposal")


class _Service(rpc.FederationServicer):
    def __init__(
        self, access: AccessControl, machine: Coordinator, store: Store, monitor: Monitor
    ) -> None:
        self._access, self._machine, self._store, self._monitor = access, machine, store, monitor
        self._sessions: dict[str, _Session] = {}
        self._inbox: asyncio.Queue[tuple[_Session, wire.Up | None] | Amended] = asyncio.Queue()
        # For messages in the inbox, so that uploads wait in the network's buffers, not in memory.
        self._room = asyncio.Semaphore(8)
        self._stopped = asyncio.Event()

    async def Describe(self, request: wire.Hello, context: Context) -> wire.Description:
        async with self._caller(context):
            self._access.check_hello(request)
        start = self._machine.history.start
        return wire.Description(time=time.time(), layout=start.layout if start else b"")

    async def Session(self, request_iterator: Any, context: Context) -> AsyncIterator[wire.Down]:
        async with self._caller(context) as (name, certificate):
            first = await asyncio.wait_for(anext(request_iterator, wire.Up()), HELLO_SECONDS)
            self._access.check_hello(first.hello)
            while not self._in_force(certificate):
                self._access.name(certificate)
                yield wire.Down(waiting=wire.Waiting(phase="admission", members=[name]))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), GLANCE_SECONDS)
                    return
        session = _Session(name)
        self._inbox.put_nowait((session, first))
        reader = asyncio.create_task(self._read(session, request_iterator, certificate))
        try:
            while message := await session.outbox.get():
                session.steps_unread -= _ends_step(message)
                if isinstance(message, wire.Down):
                    yield message
                # Once its step is over the item is gone, and the member fetches the model instead.
                elif stored := self._store.blobs.get(message):
                    yield wire.Down.FromString(stored)
        finally:
            reader.cancel()
            self._inbox.put_nowait((session, None))

    @contextlib.asynccontextmanager
    async def _caller(self, context: Context) -> AsyncIterator[tuple[str, x509.Certificate]]:
        (pem,) = context.auth_context()["x509_pem_cert"]
        certificate, name = x509.load_pem_x509_certificate(pem), None
        try:
            self._access.count_call(tls.fingerprint(certificate.public_key()))
            self._refresh()
            name = self._access.name(certificate)
            yield name, certificate
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "no hello")
        except RefusedError as refusal:
            if refusal.code is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                log.warning("refused %s: %s", name or context.peer(), refusal.details)
            await context.abort(refusal.code, refusal.details)

    def _in_force(self, certificate: x509.Certificate) -> bool:
        """Whether the ledger has admitted this key. The admin's word alone is not enough."""
        key = tls.fingerprint(certificate.public_key())
        return any(member.tls_key == key for member in self._machine.history.charter.members)

    async def _read(
        self, session: _Session, requests: AsyncIterator[wire.Up], certificate: x509.Certificate
    ) -> None:
        try:
            async for message in requests:
                # TLS checks the dates only once, and a session can outlive them.
                if message.HasField("hello") or tls.invalid_dates(certificate):
                    break
                await self._room.acquire()
                self._inbox.put_nowait((session, message))
        except Exception as error:  # Whatever gRPC makes of bytes that are not a message.
            log.warning("dropped %s after an unreadable message: %s", session.member, error)
        session.outbox.put_nowait(None)

    async def run(self) -> None:
        # SEAL and the disk block, so the machine has a thread and the loop keeps serving.
        with ThreadPoolExecutor(1) as thread:
            loop, glancing = asyncio.get_running_loop(), asyncio.create_task(self._glance())
            try:
                await loop.run_in_executor(thread, self._handle, self._amended(), loop)
                while not self._machine.done:
                    if glancing.done():
                        glancing.result()
                    await loop.run_in_executor(thread, self._handle, await self._next_event(), loop)
            finally:
                glancing.cancel()
                self._stopped.set()
                for session in self._sessions.values():
                    session.outbox.put_nowait(None)

    def _amended(self) -> Amended:
        return Amended(self._access.kit.bulletin.signed, self._access.kit.charter)

    def _refresh(self) -> None:
        if self._access.refresh():
            self._inbox.put_nowait(self._amended())

    async def _glance(self) -> None:
        """Notice a new bulletin, and show everyone whom the run is waiting for."""
        shown, shown_at = None, 0.0
        while True:
            self._refresh()
            now = time.monotonic()
            if self._machine.waiting != shown or now - shown_at >= HEARTBEAT_SECONDS:
                shown, shown_at, notice = self._machine.waiting, now, self._machine.notice(now)
                self._monitor.waiting(notice)
                for session in self._sessions.values():
                    if session.outbox.empty():
                        session.send(wire.Down(waiting=notice))
            await asyncio.sleep(GLANCE_SECONDS)

    async def _next_event(self) -> Event:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(self._machine.wake_at - time.monotonic(), 60)):
                arrival = await self._inbox.get()
            if isinstance(arrival, Amended):
                return arrival
            session, message = arrival
            current = self._sessions.get(session.member)
            if message and message.HasField("hello"):
                if session.member not in self._access.kit.charter.roster:  # Removed just now.
                    session.cut()
                    return Tick()
                if current:  # A reconnection replaces a stream that may be half dead.
                    current.cut()
                self._sessions[session.member] = current = session
            elif message:
                self._room.release()
            if session is current and message:
                return Received(session.member, message)
            if session is current:
                return Disconnected(self._sessions.pop(session.member).member)
        return Tick()

    def _handle(self, event: Event, loop: asyncio.AbstractEventLoop) -> None:
        for effect in apply_effects(self._machine.handle(event, time.monotonic()), self._store):
            loop.call_soon_threadsafe(self._carry_out, effect)
        self._monitor.follow()

    def _carry_out(self, effect: SendUp | SendDown | HangUp) -> None:
        if isinstance(effect, HangUp) and effect.member in self._sessions:
            self._sessions[effect.member].cut()
        elif isinstance(effect, SendDown):
            for member in effect.members:
                if session := self._sessions.get(member):
                    session.send(effect.message)


async def serve(
    kit: Kit,
    listen: str | None = None,
    observers: Sequence[Observer] = (),
    machine: Machine = Coordinator,
) -> None:
    """Run the coordinator until the federation's run is over.

    Args:
        listen: `host:port` to bind. By default the charter's port, on loopback if the charter's
            host is, and otherwise on every interface.

    Raises:
        HaltedError: The run halted.
    """
    access, address = AccessControl(kit), kit.charter.coordinator
    listen = listen or (str(address) if address.loopback else f"[::]:{address.port}")
    with (
        disk.open_store(kit.state) as store,
        Monitor(kit.state, chain := kit.chain(), observers) as monitor,
    ):
        service = _Service(access, machine(chain, store.blobs, time.monotonic()), store, monitor)
        server = grpc.aio.server(options=SERVER_OPTIONS)
        rpc.add_FederationServicer_to_server(service, server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        try:
            server.add_secure_port(listen, access.credentials())
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {listen}: the port is in use, or the address is not this "
                "host's. Stop the other program, or choose another address with --listen."
            ) from None
        earlier = asyncio.all_tasks()
        await server.start()
        log.info("listening on %s for %s", listen, ", ".join(kit.charter.roster))
        grace = 0
        try:
            await service.run()
            grace = FLUSH_SECONDS
        finally:
            await server.stop(grace)
            # gRPC prints a traceback for each of its tasks that is cancelled before it has ended.
            if ending := asyncio.all_tasks() - earlier:
                await asyncio.wait(ending, timeout=1)
    if reason := wording.halt_reason(chain.history):
        raise HaltedError(f"the run halted: {reason}")
    log.info("run finished after round %d", chain.history.round)
