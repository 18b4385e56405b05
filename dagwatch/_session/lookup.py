"""Finding the broker that owns a topic or a segment, and an address at which it can be reached.

A lookup starts at the service URL. The broker there names the owner, or redirects the lookup to a
broker that knows better:

    service URL --redirect--> broker --redirect--> ... --connect--> owner

Three things decide what an answer's address means:

    a proxy      The answer says `proxy_through_service_url`. The client then dials the service URL
                 again, and asks the proxy to bridge the connection to the broker that was named.
    a listener   A broker may advertise several addresses, such as an internal and an external one.
                 `listener=` chooses among them, and goes with every lookup.
    TLS          An answer has a plaintext and a TLS address. A client that began with TLS never
                 follows one to plaintext.

This module does no I/O. `Session` sends the commands, and `Link` dials the routes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .._model.addresses import Address, parse_service_url
from .._model.errors import ConnectError, DagwatchError
from .._net.auth.security import require_no_downgrade
from .._protocol import schema
from .._protocol.codes import LookupResult

_MAX_REDIRECTS = 20


class Route(NamedTuple):
    """A way to a broker: addresses of which any one will do, and a proxy's target, if any."""

    addresses: tuple[Address, ...]
    proxy_to: Address | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LookupService:
    """Builds a client's lookups, and turns the addresses that brokers name into routes."""

    service_addresses: tuple[Address, ...]
    requires_tls: bool
    listener: str | None

    def command(self, name: str, *, authoritative: bool = False) -> schema.Lookup:
        return schema.Lookup(
            topic=name, authoritative=authoritative, advertised_listener_name=self.listener
        )

    def route_to(self, url: str, *, through_service_url: bool) -> Route:
        """The route to a broker's URL. Raises ValueError if that is malformed or gives up TLS.

        Every address that a broker names passes here.
        """
        broker = parse_service_url(url)[0]
        if through_service_url:
            return Route(self.service_addresses, proxy_to=broker)
        require_no_downgrade(self.service_addresses[0], broker)
        return Route((broker,))

    def route_to_owner(self, reply: schema.LookupResponse) -> Route:
        """The route to the broker that a lookup's answer names. Raises as `route_to` does."""
        urls = [reply.brokerServiceUrl, reply.brokerServiceUrlTls]
        if self.requires_tls:
            urls.reverse()
        url = urls[0] or urls[1]
        return self.route_to(url, through_service_url=reply.proxy_through_service_url)

    def with_listener_advice(self, cause: DagwatchError, route: Route) -> DagwatchError:
        """Add a remedy to a failed dial, if a broker and not the user named the route."""
        if route.addresses == self.service_addresses or type(cause) is not ConnectError:
            return cause
        if self.listener is None:
            advice = "if its address is an internal one, choose another with listener="
        else:  # a broker redirects to the internal address before it checks the name
            advice = f"also check that it advertises the listener {self.listener!r}"
        explained = ConnectError(f"{cause}; {advice}")
        explained.__cause__ = cause.__cause__
        return explained


class OwnerLookup:
    """One lookup of a name, as it follows redirects from broker to broker."""

    def __init__(self, service: LookupService, name: str) -> None:
        self.name = name
        self.has_found_owner = False
        self._service = service
        self._authoritative = False
        self._redirects = 0

    def command(self) -> schema.Lookup:
        """The command for the next broker."""
        return self._service.command(self.name, authoritative=self._authoritative)

    def follow(self, reply: schema.LookupResponse) -> Route:
        """The route to the owner if `has_found_owner` is now true, else to the next broker to ask.

        Raises ValueError if the answer is unusable, or is one redirect too many.
        """
        if reply.response != LookupResult.REDIRECT:
            self.has_found_owner = True
        elif self._redirects == _MAX_REDIRECTS:
            raise ValueError(f"the lookup was redirected {_MAX_REDIRECTS} times")
        else:
            self._redirects += 1
            self._authoritative = reply.authoritative
        return self._service.route_to_owner(reply)


def blame_listener_name(error: DagwatchError) -> None:
    """Make the refusal of an unknown listener final, and add the remedy.

    A broker sends it with the code of a segment that is still loading, which is retryable.
    """
    error.retryable = False
    error.args = (f"{error}; give listener= a name from the brokers' advertisedListeners",)
