"""Hosts, addresses and networks, as settings and callers give them. Bad text raises ValueError."""

import ipaddress
import re
from functools import lru_cache

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
MAX_PORT = 65535


def items(text: str) -> list[str]:
    """Of a list with commas or blanks between."""
    return text.replace(",", " ").split()


def networks(text: str) -> tuple[Network, ...]:
    return tuple(ipaddress.ip_network(item) for item in items(text))


def host_of(address: str) -> str:
    """A port that listens on every address sees IPv4 callers in their IPv6 form."""
    return re.sub(r"^::ffff:(?=\d+\.)", "", address.rpartition(":")[0].strip("[]"))


@lru_cache(4096)
def is_among(address: str, listed: tuple[Network, ...]) -> bool:
    """Whether HOST:PORT, with a numeric host, lies in one of the networks."""
    try:
        host = ipaddress.ip_address(host_of(address))
    except ValueError:
        return False
    return any(host in network for network in listed)


def parse_host(text: str) -> str:
    host = text.removeprefix("[").removesuffix("]")
    if re.fullmatch(r"[\d.]*|.*:.*", host):
        return str(ipaddress.ip_address(host))
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}", host):
        raise ValueError
    return host.lower()


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127[\d.]+", host))


def split_address(text: str) -> tuple[str, int | None]:
    """HOST or HOST:PORT, with an IPv6 address in brackets."""
    match = re.fullmatch(r"(\[.*\]|[^:]*)(?::(.*))?", text)
    if not match or not (match[2] is None or (match[2].isdecimal() and 1 <= int(match[2]) <= MAX_PORT)):
        raise ValueError
    return parse_host(match[1]), None if match[2] is None else int(match[2])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
