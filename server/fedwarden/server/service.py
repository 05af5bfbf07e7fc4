"""The gRPC shell around the coordinator's machine: mutual TLS, sessions, disk and clock."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
from cryptography import x509
from grpc_health.v1 import health, health_pb2_grpc

from fedwarden.common import certificates, storage
from fedwarden.common.effects import SendDown
from fedwarden.common.errors import HaltedError, SetupError
from fedwarden.common.kit import Kit
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.transport import SERVER_OPTIONS
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc
from fedwarden.server.machine import Coordinator, Disconnected, Event, Received, Tick

log = logging.getLogger("fedwarden")
Context = grpc.aio.ServicerContext[wire.Up, wire.Down]
Machine = Callable[[Chain, storage.Vault, float], Coordinator]
# A member that leaves this many steps unread is cut off; it catches up when it reconnects.
MAX_STEPS_BEHIND = 3
FLUSH_SECONDS = 5


@dataclass(eq=False)
class _Session:
    """One member's stream. Its outbox shares each broadcast with the other sessions."""

    member: str
    outbox: asyncio.Queue[wire.Down | None] = field(default_factory=asyncio.Queue)
    steps_unread: int = 0

    def send(self, message: wire.Down) -> None:
        self.steps_unread += message.HasField("cohort")
        self.outbox.put_nowait(message)
        if self.steps_unread > MAX_STEPS_BEHIND:
            while not self.outbox.empty():
                self.outbox.get_nowait()
            self.outbox.put_nowait(None)


class _Service(rpc.FederationServicer):
    def __init__(self, kit: Kit, machine: Coordinator, store: storage.Store) -> None:
        self._kit, self._machine, self._store = kit, machine, store
        self._names = {member.tls_key: member.name for member in kit.charter.members}
        self._sessions: dict[str, _Session] = {}
        # Bounded, so that uploads wait in the network's buffers and not in memory.
        self._inbox: asyncio.Queue[tuple[_Session, wire.Up | None]] = asyncio.Queue(8)

    async def Session(self, request_iterator: Any, context: Context) -> AsyncIterator[wire.Down]:
        (pem,) = context.auth_context()["x509_pem_cert"]
        certificate = x509.load_pem_x509_certificate(pem)
        session = _Session(await self._authorise(certificate, context))
        first = await anext(request_iterator, wire.Up())
        if first.hello.charter != self._kit.charter_digest:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                "its charter differs from this kit's; both need the same signed federation.toml",
            )
        await self._inbox.put((session, first))
        reader = asyncio.create_task(self._read(session, request_iterator, certificate))
        try:
            while message := await session.outbox.get():
                session.steps_unread -= message.HasField("cohort")
                yield message
        finally:
            reader.cancel()
            await asyncio.shield(self._inbox.put((session, None)))

    async def _authorise(self, certificate: x509.Certificate, context: Context) -> str:
        """The caller's name. Being issued by the authority is not enough."""
        name = self._names.get(certificates.fingerprint(certificate.public_key()))
        problem = certificates.invalid_dates(certificate) if name else "is not on the roster"
        if problem or not name:
            log.warning("refused %s: its certificate %s", name or context.peer(), problem)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"this certificate {problem}")
        return name

    async def _read(
        self, session: _Session, requests: AsyncIterator[wire.Up], certificate: x509.Certificate
    ) -> None:
        try:
            async for message in requests:
                # TLS checks the dates only once, and a session can outlive them.
                if message.HasField("hello") or certificates.invalid_dates(certificate):
                    break
                await self._inbox.put((session, message))
        except Exception as error:  # Whatever gRPC makes of bytes that are not a message.
            log.warning("dropped %s after an unreadable message: %s", session.member, error)
        session.outbox.put_nowait(None)

    async def run(self) -> None:
        # SEAL and the disk block, so the machine has a thread and the loop keeps serving.
        with ThreadPoolExecutor(1) as thread:
            loop, event = asyncio.get_running_loop(), Tick()
            await loop.run_in_executor(thread, self._handle, event, loop)
            while not self._machine.done:
                await loop.run_in_executor(thread, self._handle, await self._next_event(), loop)
        for session in self._sessions.values():
            session.outbox.put_nowait(None)

    async def _next_event(self) -> Event:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(self._machine.wake_at - time.monotonic(), 60)):
                session, message = await self._inbox.get()
            current = self._sessions.get(session.member)
            if message and message.HasField("hello"):
                if current:  # A reconnection replaces a stream that may be half dead.
                    current.outbox.put_nowait(None)
                self._sessions[session.member] = current = session
            if session is current and message:
                return Received(session.member, message)
            if session is current:
                return Disconnected(self._sessions.pop(session.member).member)
        return Tick()

    def _handle(self, event: Event, loop: asyncio.AbstractEventLoop) -> None:
        for send in storage.perform(self._machine.handle(event, time.monotonic()), self._store):
            assert isinstance(send, SendDown)
            loop.call_soon_threadsafe(self._send, send)

    def _send(self, send: SendDown) -> None:
        for member in send.members:
            if session := self._sessions.get(member):
                session.send(send.message)


async def serve(kit: Kit, listen: str | None = None, machine: Machine = Coordinator) -> None:
    """Run the coordinator until the federation's run is over.

    Args:
        listen: `host:port` to bind. By default the charter's port, on loopback if the charter's
            host is, and otherwise on every interface.

    Raises:
        HaltedError: The run halted.
    """
    kit.certificate()
    credentials = grpc.ssl_server_credentials(
        [(kit.read("tls.key"), kit.read("tls.crt"))],
        root_certificates=kit.charter.authority.encode(),
        require_client_auth=True,
    )
    address = kit.charter.coordinator
    listen = listen or (str(address) if address.loopback else f"[::]:{address.port}")
    with storage.open_store(kit.state) as store:
        chain = kit.chain()
        service = _Service(kit, machine(chain, store.vault, time.monotonic()), store)
        server = grpc.aio.server(options=SERVER_OPTIONS)
        rpc.add_FederationServicer_to_server(service, server)
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        try:
            server.add_secure_port(listen, credentials)
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {listen}: the port is in use, or the address is not this "
                "host's. Stop the other program, or choose another address with --listen."
            ) from None
        await server.start()
        log.info("listening on %s for %s", listen, ", ".join(kit.charter.roster))
        grace = 0
        try:
            await service.run()
            grace = FLUSH_SECONDS
        finally:
            await server.stop(grace)
    if reason := chain.history.halt_reason:
        raise HaltedError(f"the run halted: {reason}")
    log.info("run finished after %d rounds", chain.history.round)
