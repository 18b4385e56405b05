"""Service and admin URLs."""

import ipaddress
import re
from dataclasses import dataclass

from .arguments import require_str

_DEFAULT_PORTS = {
    "pulsar": 6650,
    "pulsar+ssl": 6651,
    "ws": 80,
    "wss": 443,
    "http": 80,
    "https": 443,
}
_TLS_SCHEME_OF = {"pulsar": "pulsar+ssl", "ws": "wss", "http": "https"}
_PLAIN_SCHEME_OF = {tls: plain for plain, tls in _TLS_SCHEME_OF.items()}
_CREDENTIALS = re.compile(r"[@?#]|eyJ[\w-]+\.[\w-]+\.")  # the last is a JWT
_AUTHORITY = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_tls(self) -> bool:
        return self.scheme in _PLAIN_SCHEME_OF

    @property
    def plain_scheme(self) -> str:
        return _PLAIN_SCHEME_OF.get(self.scheme, self.scheme)

    @property
    def tls_scheme(self) -> str:
        return _TLS_SCHEME_OF[self.plain_scheme]

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


def parse_service_url(url: object) -> tuple[Address, ...]:
    return _parse("url", url, schemes=("pulsar", "ws"), example="pulsar://localhost:6650")


def parse_admin_url(url: object) -> tuple[Address, ...]:
    return _parse("admin_url", url, schemes=("http",), example="http://localhost:8080")


def _parse(name: str, url: object, schemes: tuple[str, ...], example: str) -> tuple[Address, ...]:
    text = require_str(name, url).strip()
    if _CREDENTIALS.search(text):
        # Not quoted, since this is where a password or a token would be.
        raise ValueError(f"{name} must hold no credentials, query or fragment; write {example}")

    def refuse(cause: str) -> ValueError:
        return ValueError(f"{name} {text!r} {cause}; write it like {example}")

    scheme, separator, hosts = text.lower().partition("://")
    if not separator or _PLAIN_SCHEME_OF.get(scheme, scheme) not in schemes:
        plain = " or ".join(f"{each}://" for each in schemes)
        tls = " or ".join(f"{_TLS_SCHEME_OF[each]}://" for each in schemes)
        raise refuse(f"must start with {plain}, or for TLS with {tls}")

    addresses = []
    for listed in hosts.split(","):
        authority = listed.strip().removeprefix(f"{scheme}://").removesuffix("/")
        if "://" in authority:
            raise refuse("must have one scheme for all its addresses")
        if "/" in authority:
            raise refuse("must have no path")
        match = _AUTHORITY.fullmatch(authority)
        if not match or (match["ipv6"] and not _is_ipv6(match["ipv6"])):
            raise refuse(f"has {authority!r} where host:port belongs")
        port = int(match["port"] or _DEFAULT_PORTS[scheme])
        if not 0 < port < 65536:
            raise refuse("has a port outside 1 to 65535")
        addresses.append(Address(scheme, match["ipv6"] or match["name"], port))
    return tuple(dict.fromkeys(addresses))


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True
