"""The servers' listen addresses, and the job's token and TLS certificate."""

import contextlib
import dataclasses
import ipaddress
import itertools
from collections.abc import Sequence
from pathlib import Path

from psstrategy.errors import JobError
from psstrategy.launch.spec import JobSpec, StrPath
from psstrategy.transport.addresses import format_address, is_loopback
from psstrategy.transport.certificates import generate_certificate
from psstrategy.transport.security import (
    ConnectionConfig,
    TlsConfig,
    generate_token,
)


def is_loopback_host(host: str) -> bool:
    return is_loopback(format_address(host, 1))


def get_bind_candidates(spec: JobSpec, advertised_host: str) -> list[str]:
    """The hosts that a server should try to bind, in order."""
    if spec.bind is not None:
        return [spec.bind.strip("[]")]
    if is_loopback_host(advertised_host):
        return [advertised_host]
    # A name may resolve to loopback on its own host, and an address may belong to a NAT gateway.
    wildcard_addresses = ["::", "0.0.0.0"]
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(advertised_host)), *wildcard_addresses]
    return wildcard_addresses


def load_user_certificate(spec: JobSpec, hosts: Sequence[str] = ()) -> TlsConfig | None:
    """Read the files that `spec` names, and verify the certificate for each of `hosts`.

    gRPC would report an invalid certificate only as repeated connection failures.
    """
    if spec.tls_certificate is None or spec.tls_key is None:
        return None
    import ssl

    authority_path = spec.tls_authority or spec.tls_certificate
    tls = TlsConfig(*map(_read_pem_file, (spec.tls_certificate, spec.tls_key, authority_path)))
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        server_context.load_cert_chain(spec.tls_certificate, spec.tls_key, password="")
        client_context.load_verify_locations(authority_path)
        for host in hosts:
            to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
            client = client_context.wrap_bio(to_client, to_server, server_hostname=host)
            server = server_context.wrap_bio(to_server, to_client, server_side=True)
            for endpoint in (client, server, client):
                with contextlib.suppress(ssl.SSLWantReadError):
                    endpoint.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise JobError(
            f"workers would reject {spec.tls_certificate}: {error.verify_message.rstrip('.')}; "
            "see --advertise and --tls-authority"
        ) from None
    except ssl.SSLError as error:
        raise ValueError(
            f"{spec.tls_certificate} and {spec.tls_key} must be a PEM certificate and its "
            f"unencrypted key, and --tls-authority a PEM certificate: {error.reason or error}"
        ) from None
    return tls


def _read_pem_file(path: StrPath) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


def create_connection_config(
    spec: JobSpec, advertised_hosts: Sequence[str], bound_hosts: Sequence[str]
) -> ConnectionConfig:
    """A new token, and TLS unless all hosts are loopback or `spec.allow_plaintext` is set."""
    tls = load_user_certificate(spec, advertised_hosts)
    is_loopback_only = all(map(is_loopback_host, [*advertised_hosts, *bound_hosts]))
    if not (tls or spec.allow_plaintext or is_loopback_only):
        tls = generate_certificate(advertised_hosts)
    heartbeat_timeout = spec.get_heartbeat_timeout()
    return ConnectionConfig(generate_token(), tls, spec.allow_plaintext, heartbeat_timeout)


def build_connection_env(config: ConnectionConfig, *, is_server: bool) -> dict[str, str]:
    """Only servers get the private key. Inherited TLS variables are cleared."""
    if config.tls is not None and not is_server:
        config = dataclasses.replace(config, tls=dataclasses.replace(config.tls, key=None))
    tls_names = itertools.product(("CERTIFICATE", "KEY", "AUTHORITY"), ("", "_FILE"))
    return {f"PSSTRATEGY_TLS_{name}{suffix}": "" for name, suffix in tls_names} | config.to_env()
