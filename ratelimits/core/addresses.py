"""Addresses as proxies write them, and which of them is the caller's."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import NamedTuple

from ratelimits.core.errors import InvalidValue, quote

UNIX = "unix"
_IPV4_IN_IPV6 = b"\0" * 10 + b"\xff\xff"
_LONGEST = 100
_DECORATED = re.compile(r"\[([^]]+)\](?::[0-9]+)?|([0-9.]+):[0-9]+")


class Address(NamedTuple):
    text: str
    number: int  # In IPv6's space, where IPv4 is ::ffff:0:0/96.
    caller: str  # What is counted: an IPv4 address, or the /64 that one IPv6 customer is given.


# A unix socket's peer, or a peer that is no address. All such callers share one budget.
NO_ADDRESS = Address("", -1, "unknown")


class Network(NamedTuple):
    """The addresses whose ``number >> shift`` is ``prefix``."""

    shift: int
    prefix: int

    @classmethod
    def of(cls, canonical: str) -> "Network":
        """From text that `canonical_network` returned."""
        text, _, length = canonical.partition("/")
        width, packed = (128, inet_pton(AF_INET6, text)) if ":" in text else (32, inet_pton(AF_INET, text))
        shift = width - int(length or width)
        return cls(shift, int.from_bytes(packed if width == 128 else _IPV4_IN_IPV6 + packed) >> shift)

    def holds(self, address: Address) -> bool:
        return address.number >> self.shift == self.prefix


def parse_address(text: str) -> Address | None:
    """Read an address with or without a port, brackets or a zone. None if it is junk."""
    return _parse_address(text) if len(text) <= _LONGEST else None


@lru_cache(maxsize=4096)
def _parse_address(text: str) -> Address | None:
    text = text.strip()
    try:
        if ":" not in text:
            return Address(text, int.from_bytes(_IPV4_IN_IPV6 + inet_pton(AF_INET, text)), text)
        if decorated := _DECORATED.fullmatch(text):
            return _parse_address(decorated[1] or decorated[2])
        packed = inet_pton(AF_INET6, text.partition("%")[0])
    except (OSError, ValueError):
        return None
    if packed.startswith(_IPV4_IN_IPV6):
        return _parse_address(inet_ntop(AF_INET, packed[12:]))
    caller = f"{inet_ntop(AF_INET6, packed[:8] + bytes(8))}/64"
    return Address(inet_ntop(AF_INET6, packed), int.from_bytes(packed), caller)


def canonical_network(text: str) -> str:
    """The one spelling of an address or a range."""
    host, slash, length = text.strip().partition("/")
    address = parse_address(host)
    try:
        if address is None:
            raise ValueError
        network = ipaddress.ip_network(f"{address.text}{slash}{length.strip()}", strict=False)
    except ValueError:
        raise InvalidValue(
            f"{quote(text)} is not an address or a range. Write one like 203.0.113.5 or 203.0.113.0/24."
        ) from None
    return address.text if not slash or (network.version, network.prefixlen) == (4, 32) else str(network)


class Proxies:
    """The proxies in front of a site: how many there are and where they may be."""

    def __init__(self, count: int, networks: Iterable[str]) -> None:
        names = list(networks)
        self._hops = range(count)
        self._unix = UNIX in names
        self._networks = [Network.of(canonical_network(name)) for name in names if name != UNIX]
        self._trusts = lru_cache(maxsize=256)(self.trusts)

    def trusts(self, address: Address) -> bool:
        return self._unix if address is NO_ADDRESS else any(net.holds(address) for net in self._networks)

    def caller(self, peer: str, forwarded_for: str) -> Address:
        """Walk ``X-Forwarded-For`` from the right, for as long as a trusted proxy vouches for the next entry."""
        address = parse_address(peer) if peer else NO_ADDRESS
        if address is None:  # uvicorn copies even junk from the header to the peer.
            return NO_ADDRESS
        for _ in self._hops:
            if not self._trusts(address):
                break
            forwarded_for, _comma, entry = forwarded_for.rpartition(",")
            if (behind := parse_address(entry)) is None:
                break
            address = behind
        return address
