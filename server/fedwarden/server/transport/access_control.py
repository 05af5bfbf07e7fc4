"""Who may open a session: certificates against the admin's newest roster, and limits on callers."""

import logging
import time
from collections import defaultdict, deque
from pathlib import Path

import grpc
from cryptography import x509

from fedwarden.common.errors import FedwardenError
from fedwarden.common.membership import tls
from fedwarden.common.membership.kit import BULLETIN, Kit
from fedwarden.common.protocol.transport import PROTOCOL
from fedwarden.proto.v1 import federation_pb2 as wire

log = logging.getLogger("fedwarden")
MAX_CALLS, CALL_WINDOW = 30, 10  # A member's calls in so many seconds. Back-off stays below it.
DAY = 24 * 3600
UNKNOWN = "is not on the roster. If it was just admitted, the coordinator needs the new bulletin"


class RefusedError(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self.code, self.details = code, details


class AccessControl:
    """Holds the coordinator's kit, and follows it when a bulletin is applied during the run."""

    def __init__(self, kit: Kit) -> None:
        self.kit, self._stamp = kit, _stamp(kit.path)
        self._calls: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_CALLS))
        self._warned_at = -float("inf")
        kit.certificate()

    def credentials(self) -> grpc.ServerCredentials:
        """Read again for each connection, so that a renewed certificate needs no restart."""

        def current() -> grpc.ServerCertificateConfiguration:
            pair = self.kit.read("tls.key"), self.kit.read("tls.crt")
            return grpc.ssl_server_certificate_configuration(
                [pair], self.kit.charter.authority.encode()
            )

        return grpc.dynamic_ssl_server_credentials(current(), current, True)

    def refresh(self) -> bool:
        """Take up any new bulletin, and warn daily of certificates near their end."""
        if changed := (stamp := _stamp(self.kit.path)) != self._stamp:
            self._stamp = stamp
            try:
                self.kit = self.kit.reopen()
            except FedwardenError as error:
                log.error("keeping the present charter: %s", error)
        if time.monotonic() - self._warned_at > DAY:
            self._warned_at = time.monotonic()
            for name, pem in self.kit.bulletin.certificates.items():
                issued = tls.issued_by(self.kit.charter.authority, pem.encode())
                if warning := issued and tls.expiry_warning(issued, name):
                    log.warning("%s", warning)
        return changed

    def name(self, certificate: x509.Certificate) -> str:
        """The caller's name. Being issued by the authority is not enough."""
        key = tls.fingerprint(certificate.public_key())
        name = next((m.name for m in self.kit.charter.members if m.tls_key == key), None)
        problem = tls.invalid_dates(certificate) if name else UNKNOWN
        if problem or not name:
            raise RefusedError(grpc.StatusCode.PERMISSION_DENIED, f"this certificate {problem}")
        return name

    def count_call(self, name: str) -> None:
        calls, now = self._calls[name], time.monotonic()
        if len(calls) == MAX_CALLS and now - calls[0] < CALL_WINDOW:
            details = f"over the limit of {MAX_CALLS} calls in {CALL_WINDOW} s"
            raise RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        calls.append(now)

    def check_hello(self, hello: wire.Hello) -> None:
        if hello.charter != self.kit.charter_digest:
            details = "its charter differs from this kit's; both must come from one `init`"
        elif hello.protocol != PROTOCOL:
            details = (
                f"it speaks protocol version {PROTOCOL} and this client {hello.protocol}; install "
                "the same release of fedwarden on both"
            )
        else:
            return
        raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, details)


def _stamp(kit: Path) -> int:
    return (kit / BULLETIN).stat().st_mtime_ns
