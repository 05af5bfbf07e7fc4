"""`fedwarden doctor`: finds out why a client cannot join, one layer at a time."""

import base64
import http.client
import os
import shutil
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote, urlsplit

import grpc
from cryptography import x509

from fedwarden.client.transport.link import explain, open_channel
from fedwarden.common.config.charter import Address
from fedwarden.common.errors import FedwardenError, SetupError
from fedwarden.common.membership import tls
from fedwarden.common.membership.kit import Kit
from fedwarden.common.protocol.transport import PROTOCOL
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import federation_pb2_grpc as rpc

TIMEOUT = 10  # Seconds for each network check.
MAX_SKEW = 300  # Seconds between this clock and the coordinator's.
LOW_DISK = 1 << 30  # Bytes.
# OpenSSL's verification codes.
NOT_YET_VALID, EXPIRED = 9, 10


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["ok", "warning", "failed"]
    text: str


class _WarningError(Exception):
    """A run can start, but something needs attention."""


def check(name: str, probe: Callable[[], str]) -> Check:
    try:
        return Check(name, "ok", probe())
    except _WarningError as warning:
        return Check(name, "warning", str(warning))
    except FedwardenError as error:
        return Check(name, "failed", str(error))


class Doctor:
    """Checks one kit, and the way from it to the coordinator at `address`.

    Attributes:
        description: The coordinator's answer, once it has given one.
    """

    def __init__(self, kit: Kit, address: Address) -> None:
        self._kit, self._address = kit, address
        self._proxy = _proxy(address)
        self._served: x509.Certificate | None = None
        self.description = wire.Description()

    def checks(self) -> Iterator[Check]:
        yield check("certificate", self._certificate)
        yield check("storage", self._storage)
        yield check("ledger", lambda: f"{self._kit.chain().history.height} entries verify")
        route = {"proxy": self._port} if self._proxy else {"dns": self._dns, "port": self._port}
        client = self._kit.manifest.role == "client"
        rest = {"version": self._version, "clock": self._clock} if client else {}
        for name, probe in (route | {"tls": self._tls, "name": self._name} | rest).items():
            yield (result := check(name, probe))
            if result.result == "failed":
                return

    def _certificate(self) -> str:
        certificate = self._kit.certificate()
        if self._kit.manifest.role == "client":
            self._kit.identity()
        if warning := tls.expiry_warning(certificate, "this kit"):
            raise _WarningError(warning)
        return f"valid until {certificate.not_valid_after_utc:%Y-%m-%d}"

    def _storage(self) -> str:
        path = self._kit.path
        if not os.access(path, os.W_OK):
            raise SetupError(f"user {os.getuid()} cannot write in {path}; run as the kit's owner")
        if shared := [key.name for key in path.glob("*.key") if key.stat().st_mode & 0o077]:
            raise _WarningError(
                f"other users can read {', '.join(shared)}; run `chmod -R go= {path}`"
            )
        free = shutil.disk_usage(path).free
        if free < LOW_DISK:
            raise _WarningError(f"only {free >> 20} MiB is free; a kit holds about 15 checkpoints")
        return f"{free >> 30} GiB free"

    def _dns(self) -> str:
        host = self._address.host
        try:
            found = socket.getaddrinfo(host, self._address.port, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            raise SetupError(
                f"the name {host} does not resolve. Add it to this site's DNS or /etc/hosts."
            ) from None
        return f"{host} is {', '.join(sorted({str(entry[4][0]) for entry in found}))}"

    def _connect(self) -> socket.socket:
        address, proxy = self._address, self._proxy and urlsplit(self._proxy)
        if not proxy:
            return socket.create_connection((address.host, address.port), TIMEOUT)
        tunnel = http.client.HTTPConnection(proxy.hostname or "", proxy.port or 443, TIMEOUT)
        login = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
        headers = {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
        tunnel.set_tunnel(address.host, address.port, headers if proxy.username else {})
        tunnel.connect()
        return tunnel.sock

    def _port(self) -> str:
        address, proxy = self._address, self._proxy.rpartition("@")[2]  # Without its password.
        try:
            self._connect().close()
        except (OSError, ValueError, http.client.HTTPException) as error:
            if proxy:
                raise SetupError(
                    f"the proxy {proxy} does not reach {address}: {error}. Have it allow CONNECT "
                    f"to that port, or add {address.host} to no_proxy."
                ) from None
            if isinstance(error, ConnectionRefusedError):
                raise SetupError(
                    f"nothing listens at {address}. Start `fedwarden coordinator` there."
                ) from None
            raise SetupError(
                f"{address} does not answer: {error}. Open outbound TCP port {address.port} in the "
                "firewall, or set https_proxy."
            ) from None
        return f"{address} answers" + (f" through {proxy}" if proxy else "")

    def _tls(self) -> str:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # The next check does it, and can list the names.
        context.load_verify_locations(cadata=self._kit.charter.authority)
        context.set_alpn_protocols(["h2"])
        try:
            with closing(self._connect()) as plain, context.wrap_socket(plain) as secure:
                self._served = x509.load_der_x509_certificate(secure.getpeercert(True) or b"")
        except ssl.SSLCertVerificationError as error:
            raise SetupError(
                {
                    EXPIRED: "the coordinator's certificate has expired. If this host's clock is "
                    f"right, {tls.RENEWAL} at the coordinator.",
                    NOT_YET_VALID: "the coordinator's certificate is not valid yet, so this "
                    "host's clock is behind. Set it.",
                }.get(
                    error.verify_code,
                    "the server is not this federation's coordinator. Either the kit is from "
                    "another `init`, or a proxy opens TLS; have it pass this port through.",
                )
            ) from None
        except OSError as error:
            raise SetupError(
                f"what listens at {self._address} does not speak TLS ({error}). Check the port."
            ) from None
        if warning := tls.expiry_warning(self._served, "the coordinator"):
            raise _WarningError(warning)
        return "the server is this federation's coordinator"

    def _name(self) -> str:
        assert self._served
        extension = self._served.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        names, host = [str(name.value) for name in extension.value], self._address.host
        if str(tls.general_name(host).value).lower() not in map(str.lower, names):
            raise SetupError(
                f"the coordinator's certificate is for {', '.join(names)}, not {host}. Dial one of "
                "those, or have the admin add this name to coordinator.aliases."
            )
        return f"its certificate names {host}"

    def _version(self) -> str:
        hello = wire.Hello(charter=self._kit.charter_digest, protocol=PROTOCOL)
        with open_channel(self._kit, self._address) as channel:
            try:
                self.description = rpc.FederationStub(channel).Describe(hello, timeout=TIMEOUT)
            except grpc.RpcError as error:
                raise SetupError(str(explain(self._address, error))) from None
        return f"the coordinator accepts this client, with protocol version {PROTOCOL}"

    def _clock(self) -> str:
        skew = time.time() - self.description.time
        if abs(skew) > MAX_SKEW:
            raise _WarningError(
                f"this clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the "
                "coordinator's. Only certificate dates depend on it; turn on time synchronisation."
            )
        return f"within {MAX_SKEW} s of the coordinator's"


def _proxy(address: Address) -> str:
    """The proxy that gRPC would use."""
    exempt = {"no": _first_set("no_grpc_proxy", "no_proxy")}
    if address.loopback or urllib.request.proxy_bypass_environment(address.host, exempt):  # type: ignore[attr-defined]
        return ""
    return _first_set("grpc_proxy", "https_proxy", "http_proxy")


def _first_set(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")
