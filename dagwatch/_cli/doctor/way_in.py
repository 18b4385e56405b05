"""Follows the way into a cluster one step at a time, to say where it breaks.

    name -> TCP -> TLS -> handshake -> token -> proxy     for each address of the URL
    watch -> lookup -> controller                         if any of them got through
    admin                                                 for each address of the admin URL

Each step runs the code that a client runs there, so its error and remedy are the client's too.
"""

import socket
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

import trio

from ..._admin.client import Admin
from ..._admin.stalls import enumerate_briefly
from ..._client import Client
from ..._model.addresses import Address
from ..._model.errors import AuthError, ConnectError, DagwatchError, TopicNotFoundError
from ..._model.layout import Layout
from ..._model.names import TopicName
from ..._net.auth.security import require_no_downgrade
from ..._net.auth.tokens import Token
from ..._net.connection import Connection, ConnectionSettings, Purpose
from ..._net.dial import connect, describe, start_tls
from ..._net.handshake import ANY_BROKER, ProxyFoundError, ProxyTarget, blame_old_proxy
from ..._net.http import HttpClient
from ..._net.timers import Timers
from ..._protocol.refusals import is_namespace_missing, lacks_permission
from ..connect import ADMIN, BROKERS, Cluster
from .cures import Cures
from .owners import find_owners, reach_controller
from .report import Finding, Report, Status, within

T = TypeVar("T")

_ADDRESS_STEPS = ("name", "TCP", "TLS", "handshake", "token", "proxy")
_CLUSTER_STEPS = ("watch", "lookup", "controller")
_ASK_THE_NETWORK = "check the address, the route and any firewall"


class _BreakError(Exception):
    """A step has failed, so those behind it cannot be taken."""

    def __init__(self, step: str, cause: DagwatchError) -> None:
        self.step, self.cause = step, cause


class WayIn:
    """Checks the way to a topic or, if that is None, to a namespace.

    A mistake in the connection options is raised when it is made, before anything is dialled.
    """

    def __init__(
        self,
        cluster: Cluster,
        namespace: str,
        topic: TopicName | None,
        timeout: float,
        report: Report,
        cures: Cures,
    ) -> None:
        # "topic" or "namespace", once the brokers have said that there is no such thing.
        self.missing: str | None = None
        self._cluster, self._namespace, self._topic = cluster, namespace, topic
        self._timeout, self._report, self._cures = timeout, report, cures
        # Beside a URL that is given, the other's default may be another cluster.
        services = [each for each in (BROKERS, ADMIN) if cluster.is_given(each)] or [BROKERS]
        self._addresses = {each: each.parse(cluster.url(each)) for each in services}
        self._security = cluster.security_of(*services)
        self._client = cluster.open_client(timeout=timeout) if BROKERS in services else None

    async def check_brokers(self) -> None:
        if self._client is None:
            self._report.skip(_ADDRESS_STEPS + _CLUSTER_STEPS, "give --url")
            return
        if not any([await self._check_address(each) for each in self._addresses[BROKERS]]):
            self._report.skip(_CLUSTER_STEPS, "no broker was reached")
            return
        async with AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(self._client)
                layout = await self._watch(client)
            except DagwatchError as error:
                self._report_refusal("watch", error)
                self._report.skip(_CLUSTER_STEPS[1:], "they need the watch")
                return
            if await self._look_up(client, layout):
                await self._reach_controller(client, layout)
            else:
                self._report.skip(["controller"], "it needs the lookup")

    async def check_admin(self) -> Admin | None:
        """Return an admin for the addresses that answer, if any does."""
        if ADMIN not in self._addresses:
            self._report.skip(["admin"], "give --admin-url")
            return None
        answering = [each for each in self._addresses[ADMIN] if await self._check_admin(each)]
        return self._admin_at(answering) if answering else None

    # The steps to one address.

    async def _check_address(self, address: Address) -> bool:
        try:
            await self._dial(address)
            await self._log_in(address)
        except _BreakError as broken:
            self._report.add(broken.step, Status.BROKEN, broken.cause)
            behind = _ADDRESS_STEPS[_ADDRESS_STEPS.index(broken.step) + 1 :]
            self._report.skip(behind, f"the way to {address.authority} is broken")
            return False
        return True

    async def _dial(self, address: Address) -> None:
        add, limit = self._report.add, partial(within, self._timeout)
        silent = f"{address.host} was not resolved", "check this machine's DNS servers"
        add("name", Status.OK, await _step("name", limit(_resolve(address), *silent)))
        silent = f"{address} accepted no connection", _ASK_THE_NETWORK
        async with await _step("TCP", limit(connect(address), *silent)) as stream:
            add("TCP", Status.OK, f"connected to {address.authority}")
            if (context := self._security[BROKERS].context_for(address)) is None:
                add("TLS", Status.UNUSED, f"{address.scheme}:// is not encrypted")
                return
            silent = f"{address} did not answer in TLS", "check that it is the broker's TLS port"
            await _step("TLS", limit(start_tls(stream, address, context), *silent))
            add("TLS", Status.OK, f"the certificate of {address.host} is trusted")

    async def _log_in(self, address: Address) -> None:
        add = self._report.add
        try:
            token = await self._security[BROKERS].tokens.fetch(self._timeout)
        except AuthError as error:
            self._report.skip(["handshake"], "it needs the token")
            raise _BreakError("token", error) from None
        failure = await self._shake_hands(address, token, None)
        if failure is not None and not isinstance(failure, AuthError | ProxyFoundError):
            raise _BreakError("handshake", failure)
        add("handshake", Status.OK, f"Pulsar answers at {address.authority}")
        if isinstance(failure, AuthError):
            raise _BreakError("token", failure)
        add("token", *_judge_accepted(token))
        if not isinstance(failure, ProxyFoundError):
            add("proxy", Status.UNUSED, f"{address.authority} is a broker with scalable topics")
        elif refusal := await self._shake_hands(address, token, ANY_BROKER):
            raise _BreakError("proxy", blame_old_proxy(refusal, address, failure.version))
        else:
            add("proxy", Status.OK, f"{address.authority} leads to a broker with scalable topics")

    async def _shake_hands(
        self, address: Address, token: Token, proxy_to: ProxyTarget | None
    ) -> DagwatchError | None:
        """Open a connection and close it again. Return why it did not open, if it did not."""

        async def find_none(_: Connection) -> list[Connection]:
            return []

        def hang_up(opened: Connection) -> None:
            opened.abort(ConnectError("the check is over"))

        settings = ConnectionSettings(
            security=self._security[BROKERS],
            connect_timeout=self._timeout,
            request_timeout=self._timeout,
            keepalive=self._timeout,
        )
        connection = Connection(
            address,
            settings,
            Timers(),
            token,
            proxy_to=proxy_to,
            purpose=Purpose.GENERAL,
            find_others=find_none,
            on_open=hang_up,
            on_loss=lambda _: None,
        )
        cause = await connection.run(self._timeout)
        return None if connection.was_opened else cause

    # The steps within the cluster.

    async def _watch(self, client: Client) -> Layout | None:
        if self._topic is None:
            async with client.open_namespace_watch(self._namespace) as topics:
                count = len(topics.names)
            # A broker lists no topics for a namespace that does not exist. The lookup finds out.
            seen = f"the broker lists {count or 'no'} scalable topic{'s' * (count != 1)}"
            self._report.add("watch", Status.OK, f"{seen} under {self._namespace}")
            return None
        async with client.open_watch(str(self._topic)) as watch:
            layout = watch.layout
        if layout.classic:
            seen = f"{self._topic.classic} is classic, with partitions: {len(layout.active):,}"
        else:
            seen = f"{self._topic} has active segments: {len(layout.active):,}"
        self._report.add("watch", Status.OK, seen)
        return layout

    async def _look_up(self, client: Client, layout: Layout | None) -> bool:
        if layout is None:
            # A lookup names the broker that would own a topic, and does not create it.
            names = [TopicName(self._namespace, "dagwatch-doctor").classic]
        else:
            names = [segment._name for segment in layout.segments.values()]
        try:
            owners = await find_owners(client._pool, names)
        except DagwatchError as error:
            self._report_refusal("lookup", error)
            return False
        whose = "every segment's broker" if self._topic else "one of the namespace's brokers"
        self._report.add("lookup", Status.OK, f"reached {whose}: {enumerate_briefly(owners)}")
        return True

    async def _reach_controller(self, client: Client, layout: Layout | None) -> None:
        add = partial(self._report.add, "controller")
        if layout is None:
            add(Status.UNCHECKED, "name a topic")
            return
        if layout.classic:
            add(Status.UNUSED, "a classic topic has none")
            return
        try:
            broker = await reach_controller(client._pool, layout)
        except DagwatchError as error:
            add(Status.BROKEN, f"streams and checkpoint groups need it: {error}")
            return
        if broker:
            add(Status.OK, f"reached the broker that a stream's members join: {broker}")
        else:
            add(
                Status.UNCHECKED,
                "the topic has none until it is needed, or Pulsar names only an internal address; "
                "with TLS or a listener, list every broker in --url, so that members can ask each",
            )

    def _report_refusal(self, step: str, error: DagwatchError) -> None:
        if is_namespace_missing(error):
            self.missing = "namespace"
            self._report.add(step, Status.BROKEN, f"there is no namespace {self._namespace}")
        elif self._topic is None and lacks_permission(error):
            # A role with permissions on single topics needs none on their namespace.
            self._report.add(
                step,
                Status.UNCHECKED,
                f"the role may not use {self._namespace} as a whole; name one of your topics",
            )
        elif self._topic is not None and isinstance(error, TopicNotFoundError) and step == "watch":
            self.missing = "topic"
            missing = f"there is no {self._topic}; check the name, or create it:"
            cure = self._cures.dagwatch("topics create", self._topic.path)
            self._report.add(step, Status.BROKEN, missing, cure)
        else:
            self._report.add(step, Status.BROKEN, error)

    # The admin service.

    async def _check_admin(self, address: Address) -> bool:
        """Return whether it is worth asking this address for the settings."""
        try:
            if BROKERS in self._addresses:
                require_no_downgrade(self._addresses[BROKERS][0], address)
            await self._admin_at([address]).topics(self._namespace)
        except (DagwatchError, ValueError) as error:
            is_denied = isinstance(error, DagwatchError) and lacks_permission(error)
            self._report.add("admin", Status.UNCHECKED if is_denied else Status.BROKEN, error)
            return is_denied
        self._report.add("admin", Status.OK, f"{address} answers")
        return True

    def _admin_at(self, addresses: Sequence[Address]) -> Admin:
        security = self._security[ADMIN]
        return Admin(HttpClient(tuple(addresses), self._timeout, self._timeout, security))


async def _step(name: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except DagwatchError as error:
        raise _BreakError(name, error) from None


async def _resolve(address: Address) -> str:
    try:
        found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConnectError(
            f"cannot resolve {address.host}: {describe(error)}; check the spelling, "
            "and that this machine uses the DNS of the cluster's network"
        ) from None
    numbers = list(dict.fromkeys(str(each[4][0]) for each in found))
    meaning = "an IP address" if numbers == [address.host] else enumerate_briefly(numbers)
    return f"{address.host} is {meaning}"


def _judge_accepted(token: Token) -> Finding:
    if not token:
        return Finding(Status.OK, "let in without a token")
    if token.expired_at():
        why = "the token has expired and was let in, so the broker does not seem to check it"
        return Finding(Status.UNCHECKED, why)
    expiry = token.expires_at()
    until = f", which expires at {expiry:%Y-%m-%d %H:%M} UTC" if expiry else ""
    return Finding(Status.OK, f"let in with the token{until}")
