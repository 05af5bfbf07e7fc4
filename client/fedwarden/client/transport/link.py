"""One gRPC session with the coordinator, served by background threads."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from fedwarden.common.config.charter import Address
from fedwarden.common.errors import SetupError
from fedwarden.common.membership.kit import Kit
from fedwarden.common.protocol.transport import CLIENT_OPTIONS
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc

POLL_SECONDS = 0.2  # Only for noticing a dead session while a queue is full or empty.


class LinkError(Exception):
    """The session ended or never began; another try may work."""


def open_channel(kit: Kit, address: Address) -> grpc.Channel:
    credentials = grpc.ssl_channel_credentials(
        kit.charter.authority.encode(), kit.read("tls.key"), kit.read("tls.crt")
    )
    options = [*CLIENT_OPTIONS, ("grpc.enable_http_proxy", int(not address.loopback))]
    return grpc.secure_channel(str(address), credentials, options)


class Link:
    """Both queues are bounded, so a fast sender waits instead of filling memory.

    Args:
        waiting: Told of the coordinator's notices as they come, even while the client trains.
    """

    def __init__(self, kit: Kit, address: Address, waiting: Callable[[wire.Waiting], None]) -> None:
        self._address, self._waiting, self._channel = address, waiting, open_channel(kit, address)
        self._outbox: queue.Queue[wire.Up | None] = queue.Queue(8)
        self._inbox: queue.Queue[wire.Down | Exception] = queue.Queue(256)
        self._over = threading.Event()
        self._call = rpc.FederationStub(self._channel).Session(self._requests())
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: wire.Up | None) -> None:
        """Queue a message. If the session is dead it is dropped, and `receive` will raise."""
        while not self._over.is_set():
            with contextlib.suppress(queue.Full):
                return self._outbox.put(message, timeout=POLL_SECONDS)

    def receive(self) -> Iterator[wire.Down]:
        """Wait for a message, then yield it and all that have arrived behind it."""
        while True:
            item = self._inbox.get()
            if isinstance(item, Exception):
                raise item
            yield item
            if self._inbox.empty():
                return

    def close(self, flush_seconds: float = 0) -> None:
        if flush_seconds:
            self.send(None)
            self._over.wait(flush_seconds)
        self._over.set()
        self._channel.close()
        with contextlib.suppress(queue.Empty):  # Lets the reader finish.
            while True:
                self._inbox.get_nowait()

    def _requests(self) -> Iterator[wire.Up]:
        while not self._over.is_set():
            with contextlib.suppress(queue.Empty):
                if (message := self._outbox.get(timeout=POLL_SECONDS)) is None:
                    return
                yield message

    def _read(self) -> None:
        ending: Exception = LinkError("it closed the session")
        try:
            for message in self._call:
                if message.HasField("waiting"):
                    self._waiting(message.waiting)
                else:
                    self._inbox.put(message)
        except grpc.RpcError as error:
            ending = explain(self._address, error)
        self._over.set()
        self._inbox.put(ending)


def explain(address: Address, error: grpc.RpcError) -> Exception:
    """A `SetupError` for what no retry will mend, and otherwise a `LinkError`."""
    code, details = error.code(), error.details() or ""
    if code in (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION):
        return SetupError(f"the coordinator at {address} refused this client: {details}")
    if "CERTIFICATE_VERIFY_FAILED" in details or "Hostname Verification" in details:
        return SetupError(
            f"the server at {address} has no valid certificate of this kit's federation. "
            "Either this is the wrong kit, from another `fedwarden init`, or the coordinator's "
            "certificate has expired or lacks this name. `fedwarden doctor` tells which."
        )
    if "Connection refused" in details:
        return LinkError("connection refused, so it is not running or the port is wrong")
    if "resolv" in details:
        return LinkError(f"the name {address.host} does not resolve")
    return LinkError(details)
