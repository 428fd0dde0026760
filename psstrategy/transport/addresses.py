"""Server addresses, written as `HOST:PORT` or `[IPV6]:PORT`."""

import ipaddress

MAX_PORT = 65535
LAUNCHER_URL_PREFIX = "launcher://"
"""Precedes a checkpoint directory that a server reaches through the launcher, on its host."""


def parse_address(address: str) -> tuple[str, int]:
    """Return the host, without brackets, and the port."""
    host, _, port = address.rpartition(":")
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or is_bare_ipv6 or not port.isdecimal() or int(port) > MAX_PORT:
        raise ValueError(f"{address!r} is not an address: write HOST:PORT or [IPV6]:PORT")
    return host.strip("[]"), int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_addresses(text: str) -> list[str]:
    """Split and validate a comma-separated list of addresses."""
    addresses = [part.strip() for part in text.split(",") if part.strip()]
    for address in addresses:
        parse_address(address)
    if not addresses or len(set(addresses)) < len(addresses):
        raise ValueError(f"{text!r} must list each server once, as HOST:PORT,HOST:PORT")
    return addresses


def is_loopback(address: str) -> bool:
    host, _ = parse_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
