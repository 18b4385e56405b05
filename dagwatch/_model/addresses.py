"""Parses the URLs of brokers and of the admin service into addresses.

As in Pulsar's other clients, a URL may list several hosts, as in `pulsar://a:6650,b:6650`. `urllib`
cannot parse that. The scheme may be repeated before each host, but must be the same for all.
"""

import ipaddress
import re
from dataclasses import dataclass, replace
from urllib.parse import unquote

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
_CREDENTIALS = re.compile(r"[@?#]|eyJ[\w-]+\.[\w-]+\.")  # the last pattern matches a JWT
_AUTHORITY = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII,
)
# What a URL's path may hold unescaped, less the comma that separates addresses.
_PATH = re.compile(r"(?:/(?:[\w.~!$&'()*+;=:-]|%[0-9A-Fa-f]{2})+)*", re.ASCII)
ADMIN_ROOT = "/admin/v2"


@dataclass(frozen=True, slots=True)
class Address:
    """One host and port that can be dialled, with the scheme that says how to speak to it."""

    scheme: str
    host: str
    port: int
    path: str = ""  # the prefix under which an admin service is served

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
        return f"{self.scheme}://{self.authority}{self.path}"


def parse_service_url(url: object) -> tuple[Address, ...]:
    """Return the addresses in a `pulsar://` or `ws://` URL, or in one of their TLS forms."""
    return _parse("url", url, schemes=("pulsar", "ws"), example="pulsar://localhost:6650")


def parse_admin_url(url: object) -> tuple[Address, ...]:
    """Return the addresses in an `http://` or `https://` URL.

    Each may have a path. In `http://a,b/path`, the one path is for all.
    """
    return _parse("admin_url", url, schemes=("http",), example="http://localhost:8080")


def _parse(name: str, url: object, schemes: tuple[str, ...], example: str) -> tuple[Address, ...]:
    text = require_str(name, url).strip()
    if _CREDENTIALS.search(text):
        # The URL is not quoted, since this is where a password or a token would be.
        raise ValueError(f"{name} must hold no credentials, query or fragment; write {example}")

    def refuse(cause: str) -> ValueError:
        return ValueError(f"{name} {text!r} {cause}; write it like {example}")

    scheme, separator, hosts = text.partition("://")
    scheme = scheme.lower()
    if not separator or _PLAIN_SCHEME_OF.get(scheme, scheme) not in schemes:
        plain = " or ".join(f"{each}://" for each in schemes)
        tls = " or ".join(f"{_TLS_SCHEME_OF[each]}://" for each in schemes)
        raise refuse(f"must start with {plain}, or for TLS with {tls}")

    addresses: list[Address] = []
    for listed in map(str.strip, hosts.split(",")):
        has_scheme = listed.lower().startswith(f"{scheme}://")
        rest = listed[len(f"{scheme}://") :] if has_scheme else listed
        if "://" in rest:
            raise refuse("must have one scheme for all its addresses")
        authority, slash, path = rest.removesuffix("/").partition("/")
        authority, path = authority.lower(), slash + path
        if path and "http" not in schemes:
            raise refuse("must have no path")
        if fault := _fault_of_path(path):
            raise refuse(fault)
        # A comma inside a path must not pass for the start of a host, which would get the token.
        if addresses and addresses[-1].path not in ("", path) and not has_scheme:
            raise refuse(f"has a comma after a path, which needs %2C for it or {scheme}:// next")
        match = _AUTHORITY.fullmatch(authority)
        if not match or (match["ipv6"] and not _is_ipv6(match["ipv6"])):
            raise refuse(f"has {authority!r} where host:port belongs")
        port = int(match["port"] or _DEFAULT_PORTS[scheme])
        if not 0 < port < 65536:
            raise refuse("has a port outside 1 to 65535")
        addresses.append(Address(scheme, match["ipv6"] or match["name"], port, path))
    if not has_scheme:
        addresses = [replace(each, path=each.path or path) for each in addresses]
    return tuple(dict.fromkeys(addresses))


def _fault_of_path(path: str) -> str | None:
    if not _PATH.fullmatch(path):
        return "has a path with an empty part, or with a character that must be percent-encoded"
    if {".", ".."} & set(unquote(path).split("/")):
        return "must have no . or .. in its path"
    if path.endswith(ADMIN_ROOT):
        return f"must end before {ADMIN_ROOT}, which each request adds"
    return None


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True
