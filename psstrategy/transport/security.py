"""A job's token, TLS material and transport settings, and their environment variables."""

import contextlib
import math
import os
import secrets
import stat
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from psstrategy.transport.addresses import is_loopback

DEFAULT_HEARTBEAT_TIMEOUT = 16.0
"""TCP can take 13 s to resume after a partition of 10 s, which must not count as a lost peer."""

TRANSPORTS = ("auto", "tcp", "grpc")
"""`tcp` disables shared memory, and `grpc` also disables the data socket."""


class TokenSource(NamedTuple):
    """A token is in `variable`, in the file that `<variable>_FILE` names, or in a default file."""

    variable: str
    default_file_name: str


_JOB_TOKEN_SOURCE = TokenSource("PSSTRATEGY_TOKEN", "token")


@dataclass(frozen=True)
class TlsConfig:
    """PEM texts. Only servers need the key."""

    certificate: str
    key: str | None = field(repr=False)
    authority: str


@dataclass(frozen=True)
class ConnectionConfig:
    """A job's token and TLS material, and the `heartbeat_timeout` in seconds."""

    token: str = field(repr=False)
    tls: TlsConfig | None = None
    allow_plaintext: bool = False
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT
    job_id: str = ""
    """Separates jobs that have the same token. It is no secret."""

    def __post_init__(self) -> None:
        if not (self.token and self.token.isascii() and self.token.isprintable()):
            raise ValueError("the job's token must be one line of printable ASCII")
        if not 0 < self.heartbeat_timeout < math.inf:
            raise ValueError(
                "heartbeat_timeout (PSSTRATEGY_SILENCE) must be a positive number of seconds, "
                f"not {self.heartbeat_timeout}"
            )

    @classmethod
    def from_env(
        cls, token_source: TokenSource = _JOB_TOKEN_SOURCE, token: str | None = None
    ) -> "ConnectionConfig":
        """Read what `to_env` writes. Each secret may instead be in the file `<NAME>_FILE`."""
        certificate, key, authority = (
            _read_secret(f"PSSTRATEGY_TLS_{part}") for part in ("CERTIFICATE", "KEY", "AUTHORITY")
        )
        trusted_certificate = authority or certificate
        if key and not certificate:
            raise ValueError("PSSTRATEGY_TLS_KEY is set without PSSTRATEGY_TLS_CERTIFICATE")
        return cls(
            token=token or os.environ.get(token_source.variable) or _read_token_file(token_source),
            tls=TlsConfig(certificate, key or None, trusted_certificate)
            if trusted_certificate
            else None,
            allow_plaintext=os.environ.get("PSSTRATEGY_ALLOW_PLAINTEXT") == "1",
            heartbeat_timeout=get_heartbeat_timeout(),
            job_id=os.environ.get("PSSTRATEGY_JOB_ID", ""),
        )

    def to_env(self) -> dict[str, str]:
        env = {
            "PSSTRATEGY_TOKEN": self.token,
            "PSSTRATEGY_JOB_ID": self.job_id,
            "PSSTRATEGY_ALLOW_PLAINTEXT": str(int(self.allow_plaintext)),
            "PSSTRATEGY_SILENCE": str(self.heartbeat_timeout),
        }
        if self.tls:
            env["PSSTRATEGY_TLS_CERTIFICATE"] = self.tls.certificate
            env["PSSTRATEGY_TLS_KEY"] = self.tls.key or ""
            env["PSSTRATEGY_TLS_AUTHORITY"] = self.tls.authority
        return env

    def validate_address(self, address: str) -> None:
        """Reject a non-loopback `address` unless TLS is configured or plaintext is allowed."""
        if not (is_loopback(address) or self.tls or self.allow_plaintext):
            raise ValueError(
                f"{address} is not a loopback address, so it needs TLS: set "
                "PSSTRATEGY_TLS_CERTIFICATE_FILE (and PSSTRATEGY_TLS_KEY_FILE on servers), or on a "
                "network that you trust pass --allow-plaintext or set PSSTRATEGY_ALLOW_PLAINTEXT=1"
            )


def get_heartbeat_timeout() -> float:
    """The seconds without a response after which a peer counts as lost."""
    text = os.environ.get("PSSTRATEGY_SILENCE")
    try:
        return float(text or DEFAULT_HEARTBEAT_TIMEOUT)
    except ValueError:
        raise ValueError(f"PSSTRATEGY_SILENCE must be a number of seconds, not {text!r}") from None


def get_transport() -> str:
    transport = os.environ.get("PSSTRATEGY_TRANSPORT", "auto").lower()
    if transport not in TRANSPORTS:
        raise ValueError(f"PSSTRATEGY_TRANSPORT must be auto, tcp or grpc, not {transport!r}")
    return transport


def is_data_socket_enabled() -> bool:
    return get_transport() != "grpc" and sys.platform == "linux"


def generate_token() -> str:
    return secrets.token_urlsafe(32)


def _read_secret(name: str) -> str:
    path = os.environ.get(f"{name}_FILE")
    return os.environ.get(name) or (Path(path).read_text() if path else "")


def _read_token_file(source: TokenSource) -> str:
    if configured_path := os.environ.get(f"{source.variable}_FILE"):
        path = Path(configured_path)
    else:
        config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        path = Path(config_home, "psstrategy", source.default_file_name)
        if not path.exists():
            _create_token_file(path)
    if (mode := stat.S_IMODE(path.stat().st_mode)) & (stat.S_IWGRP | stat.S_IRWXO):
        raise ValueError(
            f"the token file {path} has mode {mode:04o}, but only its owner may write it, and only "
            "its owner and group may read it: run chmod 600 on it, or mount a Kubernetes secret "
            "with defaultMode: 0440"
        )
    return path.read_text(encoding="utf-8-sig").strip()


def _create_token_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        temporary_file.write(generate_token())
        temporary_file.flush()
        # Several roles may start at once. A hard link is atomic, and only the first one succeeds.
        with contextlib.suppress(FileExistsError):
            os.link(temporary_file.name, path)
