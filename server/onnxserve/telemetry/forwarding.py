"""Who a request is from, where proxies stand in between."""

import functools
import re
from collections.abc import Collection, Mapping
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

Network = IPv4Network | IPv6Network

# With a port, as some balancers write it, or without.
_HOP = re.compile(r"\[([^\]]+)\](?::\d+)?|([\d.]+):\d+|(.+)")
_MAX_HOP_CHARACTERS = 64
_MAX_HOPS = 32


class Proxies:
    def __init__(self, trusted: Collection[Network]) -> None:
        self._trusted = trusted
        self._read = functools.lru_cache(maxsize=4096)(self._read_hop)

    def caller(self, peer: str, headers: Mapping[bytes, bytes]) -> str:
        """Each proxy adds its own peer to the end, and a caller may have written the start.

        So this is the last address that is no trusted proxy's. It is never anything but an address.
        """
        if not (self._trusted and (header := headers.get(b"x-forwarded-for"))):
            return peer
        hops, (_, is_trusted) = header.rsplit(b",", _MAX_HOPS), self._read(peer)
        while is_trusted and hops:
            hop = hops.pop().strip().decode("latin-1")
            address, is_trusted = self._read(hop if len(hop) <= _MAX_HOP_CHARACTERS else "")
            peer = address or peer
        return peer

    def _read_hop(self, text: str) -> tuple[str, bool]:
        """Its address, if it is one, and whether that is trusted."""
        match = _HOP.fullmatch(text)
        try:
            address = ip_address(match[match.lastindex or 0].partition("%")[0] if match else "")
        except ValueError:
            return "", False
        if isinstance(address, IPv6Address):  # That is how IPv4 looks to a server on `::`.
            address = address.ipv4_mapped or address
        return str(address), any(address in network for network in self._trusted)
