"""The federation's TLS certificates. They use P-256, since gRPC's TLS refuses Ed25519."""

import hashlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import (
    CertificatePublicKeyTypes,
    PrivateKeyTypes,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=3 * 365)
# A host whose clock runs behind must still accept a new certificate.
BACKDATING = timedelta(days=1)
WARNING_PERIOD = timedelta(days=30)
RENEWAL = "have the admin run `fedwarden renew`, then install the bulletin with `fedwarden apply`"


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def fingerprint(key: CertificatePublicKeyTypes) -> str:
    """What the roster knows a TLS key by. It survives the renewal of a certificate."""
    der = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return hashlib.sha256(der).hexdigest()


def pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def private_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def issued_by(authority: str, content: bytes) -> x509.Certificate | None:
    """The certificate in `content`, if it is one that `authority` signed."""
    try:
        certificate = x509.load_pem_x509_certificate(content)
        certificate.verify_directly_issued_by(x509.load_pem_x509_certificate(authority.encode()))
    except ValueError, TypeError, InvalidSignature, x509.InvalidVersion:
        return None
    return certificate


def expiry_warning(certificate: x509.Certificate, whose: str) -> str | None:
    end = certificate.not_valid_after_utc
    if end - datetime.now(UTC) > WARNING_PERIOD:
        return None
    return f"the certificate of {whose} expires on {end:%Y-%m-%d}; {RENEWAL}"


def invalid_dates(certificate: x509.Certificate) -> str | None:
    """Why the certificate is not valid at this moment, if it is not."""
    now = datetime.now(UTC)
    if now > certificate.not_valid_after_utc:
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
    if now < certificate.not_valid_before_utc:
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d}"
    return None


@dataclass(frozen=True)
class Authority:
    """The certificate authority of one federation."""

    federation: str
    key: ec.EllipticCurvePrivateKey

    @property
    def _subject(self) -> x509.Name:
        return _name(f"fedwarden {self.federation}")

    def root(self) -> x509.Certificate:
        builder = self._builder(self._subject, self.key.public_key(), 4 * LIFETIME)
        constraints = x509.BasicConstraints(ca=True, path_length=0)
        return builder.add_extension(constraints, critical=True).sign(self.key, hashes.SHA256())

    def issue(
        self,
        name: str,
        key: CertificatePublicKeyTypes,
        *,
        hosts: Sequence[str] = (),
        lifetime: timedelta = LIFETIME,
    ) -> x509.Certificate:
        """A client's certificate or, given its `hosts`, the coordinator's."""
        # Separate usages stop a member from posing as the coordinator.
        usage = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            self._builder(_name(name), key, lifetime)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=True)
        )
        if hosts:
            builder = builder.add_extension(
                x509.SubjectAlternativeName(map(general_name, hosts)), False
            )
        return builder.sign(self.key, hashes.SHA256())

    def _builder(
        self, subject: x509.Name, key: CertificatePublicKeyTypes, lifetime: timedelta
    ) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return x509.CertificateBuilder(
            issuer_name=self._subject,
            subject_name=subject,
            public_key=key,
            serial_number=x509.random_serial_number(),
            not_valid_before=now - BACKDATING,
            not_valid_after=now + lifetime,
        )


def _name(text: str) -> x509.Name:
    common_name = text.encode()[:64].decode(errors="ignore")  # X.509's limit
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
