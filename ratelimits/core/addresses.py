"""Addresses as proxies write them, and which of them is the caller's."""

import ipaddress
import re
from collections.abc import Iterable
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import NamedTuple

from ratelimits.core.errors import InvalidValue, quote
from ratelimits.core.translation import gettext as _

UNIX = "unix"
_IPV4 = 1 << 128  # IPv4 is numbered above all of IPv6, so that no range of one holds an address of the other.
_MAPPED = bytes(10) + b"\xff\xff"  # How a dual-stack socket writes an IPv4 peer.
_NAT64 = bytes.fromhex("0064ff9b")
_LOCAL_NAT64 = _NAT64 + b"\0\1"
_TEREDO = bytes.fromhex("20010000")
# Prefixes whose addresses stand for an IPv4 client, and the byte at which it starts. Replies are routed to that
# client, so a caller cannot name another's. An ISATAP interface id is not here, since anyone can choose one.
_EMBEDDING = {
    _NAT64 + bytes(8): 12,  # RFC 6052
    _LOCAL_NAT64: 12,  # RFC 8215
    _TEREDO: 12,  # RFC 4380
    bytes.fromhex("2002"): 2,  # 6to4, RFC 3056
    bytes(12): 12,  # IPv4-compatible, RFC 4291
    bytes(8) + b"\xff\xff\0\0": 12,  # IPv4-translated, RFC 2765
}
_INTERNAL = (
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
)
_LONGEST_TEXT = 100
_DECORATED = re.compile(r"\[([^]]+)\](?::[0-9]+)?|([0-9.]+):[0-9]+")


class Address(NamedTuple):
    text: str
    number: int
    caller: str  # What is counted: an IPv4 address, or the /64 that one IPv6 customer is given.
    # Where an IPv6 address stands for an IPv4 client, the two fields above are the client's. These are the address's
    # own number, and the shift of its translator's or tunnel's prefix: no wider IPv6 range holds it.
    ipv6_number: int = -1
    ipv6_shift: int = -1


# A unix socket's peer, or a peer that is no address. All such callers share one budget.
NO_ADDRESS = Address("", -1, "unknown")


class Network(NamedTuple):
    """The addresses whose ``number >> shift`` is ``prefix``."""

    shift: int
    prefix: int

    @classmethod
    def of(cls, canonical: str) -> "Network":
        """From text that `canonical_network` returned."""
        text, _slash, length = canonical.partition("/")
        packed = inet_pton(AF_INET6 if ":" in text else AF_INET, text)
        width = 8 * len(packed)
        shift = width - int(length or width)
        is_ipv4 = width == 32 or (packed.startswith(_MAPPED) and shift <= 32)
        number = _IPV4 + int.from_bytes(packed[-4:]) if is_ipv4 else int.from_bytes(packed)
        return cls(shift, number >> shift)

    def holds(self, address: Address) -> bool:
        return address.number >> self.shift == self.prefix or self.holds_as_written(address)

    def holds_as_written(self, address: Address) -> bool:
        """Whether it holds the address itself, and not only an IPv4 client that the address stands for."""
        if address.ipv6_shift < 0:
            return address.number >> self.shift == self.prefix
        return self.shift <= address.ipv6_shift and address.ipv6_number >> self.shift == self.prefix


_internal = [Network.of(name) for name in _INTERNAL]


def parse_address(text: str) -> Address | None:
    """Read an address with or without a port, brackets or a zone. None if it is junk."""
    return _parse_address(text) if len(text) <= _LONGEST_TEXT else None


@lru_cache(maxsize=4096)
def _parse_address(text: str) -> Address | None:
    text = text.strip()
    try:
        if ":" not in text:
            return Address(text, _IPV4 + int.from_bytes(inet_pton(AF_INET, text)), text)
        if decorated := _DECORATED.fullmatch(text):
            return _parse_address(decorated[1] or decorated[2])
        packed = inet_pton(AF_INET6, text.partition("%")[0])
    except (OSError, ValueError):
        return None
    return _ipv4(packed[12:]) if packed.startswith(_MAPPED) else _ipv6(packed)


def _ipv4(packed: bytes) -> Address:
    text = inet_ntop(AF_INET, packed)
    return Address(text, _IPV4 + int.from_bytes(packed), text)


def _ipv6(packed: bytes) -> Address:
    text = inet_ntop(AF_INET6, packed)
    number = int.from_bytes(packed)
    for prefix, start in _EMBEDDING.items():
        if not packed.startswith(prefix):
            continue
        embedded = packed[start : start + 4]
        if prefix == _TEREDO:  # It inverts every bit.
            embedded = bytes(byte ^ 0xFF for byte in embedded)
        client = _ipv4(embedded)
        if prefix == _LOCAL_NAT64:
            # Only a /96 puts the client at the very end. Shorter prefixes put it elsewhere, and end in zeros.
            names_client = any(packed[13:])
        else:
            # These carry only public addresses, and must not pass for a host of the site's own network.
            names_client = not any(network.holds(client) for network in _internal)
        if names_client:
            return Address(text, client.number, client.caller, number, 128 - 8 * len(prefix))
        if prefix.startswith(_NAT64):  # One client, though we cannot say which.
            return Address(text, number, text)
    return Address(text, number, f"{inet_ntop(AF_INET6, packed[:8] + bytes(8))}/64")


def canonical_network(text: str) -> str:
    """The one spelling of an address or a range."""
    host, slash, length = (piece.strip() for piece in text.partition("/"))
    address = parse_address(host)
    try:
        if address is None:
            raise ValueError
        is_mapped = ":" in host and ":" not in address.text
        if is_mapped and length.isdigit() and int(length) >= 96:
            length = str(int(length) - 96)  # ::ffff:203.0.113.0/120 is 203.0.113.0/24.
        network = ipaddress.ip_network(f"{address.text}{slash}{length}", strict=False)
    except ValueError:
        message = _("%(text)s is not an address or a range. Write one like 203.0.113.5 or 203.0.113.0/24.")
        raise InvalidValue(message % {"text": quote(text)}) from None
    is_one_address = not slash or (network.version == 4 and network.prefixlen == 32)
    return address.text if is_one_address else str(network)


def _parse_hop(text: str) -> Address | None:
    """nginx writes ``unix:`` for a hop over a socket."""
    return parse_address(text) or (NO_ADDRESS if text.lstrip().startswith("unix:") else None)


def last_entry(forwarded_for: str) -> tuple[str, Address | None]:
    """What comes before the header's last entry, and that entry. Empty elements are no entries (RFC 9110, 5.6.1)."""
    rest, _comma, entry = forwarded_for.rstrip(", \t").rpartition(",")
    return rest, _parse_hop(entry)


class Proxies:
    """The proxies in front of a site: how many there are and where they may be."""

    def __init__(self, count: int, networks: Iterable[str]) -> None:
        names = list(networks)
        self.count = count
        self.trusts_all = any(name.endswith("/0") for name in names)
        self._unix = UNIX in names
        self._networks = [Network.of(canonical_network(name)) for name in names if name != UNIX]
        self.trusts = lru_cache(maxsize=4096)(self._trusts)  # A CDN has dozens of ranges to try.

    def _trusts(self, address: Address) -> bool:
        if address is NO_ADDRESS:
            return self._unix
        return any(network.holds_as_written(address) for network in self._networks)

    def walk(self, peer: str, forwarded_for: str) -> tuple[Address, int, str]:
        """Walk ``X-Forwarded-For`` from the right, for as long as a trusted proxy vouches for the next entry.

        Returns the caller's address, the number of entries read and the rest of the header.
        """
        address = _parse_hop(peer) if peer else NO_ADDRESS
        if address is None:  # uvicorn copies even junk from the header to the peer.
            return NO_ADDRESS, 0, ""
        hops = 0
        while hops < self.count and self.trusts(address):
            rest, behind = last_entry(forwarded_for)
            if behind is None:
                break
            address = behind
            forwarded_for = rest
            hops += 1
        return address, hops, forwarded_for
