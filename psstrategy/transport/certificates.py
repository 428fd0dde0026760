"""The self-signed certificate of one job."""

import datetime
import ipaddress
from collections.abc import Sequence

from psstrategy.transport.security import TlsConfig

_CERTIFICATE_VALIDITY_DAYS = 3650  # Longer than any job. The key is discarded when the job ends.


def generate_certificate(hosts: Sequence[str]) -> TlsConfig:
    """Generate a self-signed certificate for `hosts`. It is never written to disk."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def to_general_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "psstrategy job")])
    now = datetime.datetime.now(datetime.UTC)
    alternative_names = x509.SubjectAlternativeName(map(to_general_name, dict.fromkeys(hosts)))
    certificate_pem = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # Allows for clock skew.
        .not_valid_after(now + datetime.timedelta(days=_CERTIFICATE_VALIDITY_DAYS))
        .add_extension(alternative_names, critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
        .decode()
    )
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return TlsConfig(certificate_pem, key_pem.decode(), certificate_pem)
