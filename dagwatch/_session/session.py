"""The life of anything that a broker forgets when a connection ends.

A watch, a segment's producer and a segment's feed are sessions. Each says where it belongs
(`locate`), how to set itself up there (`attach`), how to let go (`detach`) and what an error means
(`classify`). The rest is here, and is the same for the first attempt as for every later one:

    begin_attempt -> look up the owner -> attach -> attached -> served
         ^                  |               |          |          |
         +------ delay -----+--- refused, or the connection is lost

A lost connection waits for its link's delay, which all its sessions share. A refusal waits for the
session's own. Only `served` resets either.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar

import trio

from .._model.addresses import parse_service_url
from .._model.errors import (
    ConnectError,
    DagwatchError,
    ProtocolError,
    RequestTimeoutError,
)
from .._model.log import log
from .._net.auth.security import require_no_downgrade
from .._net.connection import Connection, Purpose
from .._net.requests import ReplyT, timeout_error
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.codes import LookupResult
from .._protocol.frames import Command
from .._protocol.refusals import is_not_ready, is_unknown_listener
from .link import Link
from .pool import ConnectionPool
from .reconnect import Backoff, Delays, Retry, Route
from .status import Status

_MAX_REDIRECTS = 20
_TIMES_BEFORE_IT_IS_A_PATTERN = 3
# Attaching can take several requests, each of which queues anew on a busy connection.
_ROUND_TRIPS_TO_ATTACH = 8
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.02, 0.5


class Verdict(enum.Enum):
    RETRY = enum.auto()
    RETRY_QUIETLY = enum.auto()  # expected, as after a split, and so no outage
    WAIT = enum.auto()  # another client is in the way, which is no fault and may end at any time
    FINISHED = enum.auto()  # the session has stopped itself
    FATAL = enum.auto()


class Session(ABC):
    # Whether it sends messages, for which a broker may stop reading its whole connection.
    publishes: ClassVar[bool] = False

    def __init__(self, pool: ConnectionPool, status: Status, about: str) -> None:
        self.pool, self.status, self.about = pool, status, about
        self.connection: Connection | None = None
        self.is_attached = False
        self._link: Link | None = None
        self._next_step: Callable[[Connection], None] | None = None
        self._delays = Delays(pool.settings.backoff)
        self._waits: Delays | None = None
        self._timer = Timer()
        self._steps: trio.CancelScope | None = None
        self._closing_on: list[Connection] = []  # once for each unanswered farewell
        self._attach_is_postponed = False
        self._generation = 0
        self._restarts = self._stalls = 0

    # What each kind of session supplies.

    def locate(self) -> str | None:
        """The name whose owner must serve this session, or None if any broker can."""
        return None

    @abstractmethod
    def attach(self, connection: Connection) -> None:
        """Send the opening commands. `attached`, `served` or `refused` must follow."""

    @abstractmethod
    def detach(self, connection: Connection) -> None:
        """Undo `attach`, however far it got. The connection may be lost already."""

    def classify(self, error: DagwatchError) -> Verdict:
        return Verdict.RETRY if error.retryable and not self.status.fails_fast else Verdict.FATAL

    # What it and its owner may call.

    @property
    def hindrance(self) -> str | None:
        """Words for `waiting_for` while the broker is not reading this session's sends."""
        connection = self.connection
        if not self.publishes or connection is None or not connection.pings.are_late:
            return None
        return (
            f"{self.about} waits for {connection.address} to read its sends; the likely cause is "
            "a limit on the publish rate (the policy publishRate), or else a slow network"
        )

    @property
    def is_catching_up(self) -> bool:
        """Whether its replies are queued behind prefetched messages, which are still arriving."""
        connection = self.connection
        return not self.publishes and connection is not None and connection.is_catching_up

    def start(self) -> None:
        self.status.unattached(self)
        self.begin_attempt()

    def stop(self) -> None:
        self._end_attempt()
        self._waits = None
        self._move_to(None)
        if self.publishes:
            self.pool.slots.release(self.status.topic, self)
        self.status.settled(self)

    def attached(self) -> None:
        if self.connection is not None and not self.is_attached:
            self.is_attached = True
            self._waits = None
            self._timer.cancel()
            self.status.settled(self)

    def served(self) -> None:
        """The broker did what the session is for. That, and nothing less, resets the backoff."""
        if self.connection is not None and self._link is not None:
            self._delays.reset()
            self._link.note_service()
            self._restarts = self._stalls = 0
            self.attached()

    def served_after(self, seconds: float) -> None:
        """Count as served if the attachment lasts this long."""
        self._timer = self.pool.timers.call_later(seconds, self.served)

    def refused(self, error: DagwatchError) -> None:
        verdict = self._judge(error)
        if self._link is None:
            return
        if verdict is Verdict.WAIT:
            log.debug("%s waits: %s", self.about, error)
            self._try_again_soon()
        else:
            retry = self._try_again_later(error)
            log.info("retrying %s in %.2f s: %s", self.about, retry.delay, error)
            self.status.retrying(self, retry)
            self._leave_a_stalled_broker(error)

    def restart(self, why: str) -> None:
        """Attach afresh, for a reason that is no outage unless it keeps coming back."""
        if self.connection is None:
            return
        self._restarts += 1
        if self._restarts >= _TIMES_BEFORE_IT_IS_A_PATTERN:
            self.refused(ConnectError(f"{self.about} keeps being closed: {why}"))
        else:
            log.debug("restarting %s: %s", self.about, why)
            self._end_attempt()
            self.status.unattached(self, cause := ConnectError(why))
            self._try_again_later(cause)

    def redirect(self, route: Route) -> None:
        """Go on with this attempt at another broker."""
        link = self._link_to_attach_on(route)
        self._end_attempt()
        self._go(link, self._attach)

    def route_to(self, url: str, *, through_service_url: bool) -> Route:
        """Every address that a broker names passes here. Raises ValueError for a bad one."""
        settings, broker = self.pool.settings, parse_service_url(url)[0]
        if through_service_url:
            return Route(settings.addresses, proxy_to=broker)
        require_no_downgrade(settings.addresses[0], broker)
        return Route((broker,))

    def route_to_owner(self, reply: schema.LookupResponse) -> Route:
        urls = [reply.brokerServiceUrl, reply.brokerServiceUrlTls]
        if self.pool.settings.security.requires_tls:
            urls.reverse()
        url = urls[0] or urls[1]
        return self.route_to(url, through_service_url=reply.proxy_through_service_url)

    def lookup_of(self, name: str, *, authoritative: bool = False) -> schema.Lookup:
        listener = self.pool.settings.listener
        return schema.Lookup(
            topic=name, authoritative=authoritative, advertised_listener_name=listener
        )

    def request(
        self,
        connection: Connection,
        command: Command,
        expected: type[ReplyT],
        on_reply: Callable[[ReplyT], None],
        on_error: Callable[[DagwatchError], None] | None = None,
    ) -> None:
        """Ask as part of this attempt: an outcome that outlives the attempt is dropped."""
        generation = self._generation

        def on_outcome(outcome: ReplyT | DagwatchError) -> None:
            if generation != self._generation:
                return
            if isinstance(outcome, DagwatchError):
                (on_error or self.refused)(outcome)
            else:
                on_reply(outcome)

        connection.request(command, self.about, expected, on_outcome)

    def run_in_attempt(self, steps: Callable[[], Awaitable[None]]) -> None:
        """Run several requests in a task that ends with this attempt. An error is a refusal."""
        scope = self._steps = trio.CancelScope()

        @trio.lowlevel.enable_ki_protection
        async def run() -> None:
            with scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                try:
                    await steps()
                except DagwatchError as error:
                    self.refused(error)

        self.pool.start_soon(run)

    def send_close(
        self, connection: Connection, command: Command, then: Callable[[], None] | None = None
    ) -> None:
        """Send a closing command, whose outcome the object's own close waits for."""

        def on_outcome(_: object) -> None:
            self.status.unanswered_closes -= 1
            self._closing_on.remove(connection)
            if then:
                then()
            if self._attach_is_postponed:
                self._attach_once_closed()
            self.status.wake()

        self.status.unanswered_closes += 1
        self._closing_on.append(connection)
        connection.request(command, f"closing {self.about}", schema.Success, on_outcome)

    # What its link calls.

    def begin_attempt(self) -> None:
        self._end_attempt()
        name = self.locate()
        first_step = self._attach if name is None else partial(self._begin_lookup, name)
        self._go(self.pool.service, first_step)

    def link_opened(self, connection: Connection) -> None:
        step, self._next_step = self._next_step, None
        if step:
            step(connection)

    def link_failed(self, cause: DagwatchError) -> None:
        self._judge(self._with_listener_advice(cause))

    def link_retries(self, retry: Retry) -> None:
        self.status.retrying(self, retry)

    # The steps of an attempt.

    def _go(self, link: Link, step: Callable[[Connection], None]) -> None:
        self._move_to(link)
        self._next_step = step
        if link.connection is not None:
            self.link_opened(link.connection)
        elif self.status.fails_fast:
            link.dial_now()
        elif link.failure is not None:
            self.status.cut_off(self, link.failure)

    def _begin_lookup(self, name: str, _: Connection) -> None:
        # Only once the service link is up, so that an outage has one series of retries to report.
        self._go(self.pool.lookups, partial(self._look_up, name, False, 0))

    def _look_up(self, name: str, authoritative: bool, redirects: int, via: Connection) -> None:
        def on_reply(reply: schema.LookupResponse) -> None:
            if self._link is not None and self._link.purpose is Purpose.LOOKUPS:
                self._link.note_service()
            try:
                route = self._route_in(reply, redirects)
            except ValueError as error:
                self.refused(ProtocolError(f"{via.address} named no owner for {name}: {error}"))
                return
            if reply.response == LookupResult.REDIRECT:
                ask_again = partial(self._look_up, name, reply.authoritative, redirects + 1)
                self._go(self.pool.link_to(route), ask_again)
            else:
                self._go(self._link_to_attach_on(route), self._attach)

        lookup = self.lookup_of(name, authoritative=authoritative)
        self.request(via, lookup, schema.LookupResponse, on_reply)

    def _route_in(self, reply: schema.LookupResponse, redirects: int) -> Route:
        if reply.response == LookupResult.REDIRECT and redirects == _MAX_REDIRECTS:
            raise ValueError(f"the lookup was redirected {_MAX_REDIRECTS} times")
        return self.route_to_owner(reply)

    def _link_to_attach_on(self, route: Route) -> Link:
        if not self.publishes:
            return self.pool.link_to(route)
        slot = self.pool.slots.take(self.status.topic, self)
        return self.pool.link_to(route, Purpose.PUBLISHING, slot)

    def _attach(self, connection: Connection) -> None:
        timeout = self.pool.settings.request_timeout
        self.connection = connection
        self._timer = connection.set_deadline(
            timeout, self._give_up_attaching, round_trips=_ROUND_TRIPS_TO_ATTACH
        )
        self._attach_once_closed()

    def _attach_once_closed(self) -> None:
        # A broker that reads a producer's close and its return together still has its name in use.
        assert self.connection is not None
        self._attach_is_postponed = self.publishes and self.connection in self._closing_on
        if not self._attach_is_postponed:
            self.attach(self.connection)

    def _give_up_attaching(self) -> None:
        assert self.connection is not None
        timeout = self.pool.settings.request_timeout
        self.refused(timeout_error(self.connection.address, self.about, timeout))

    def _judge(self, error: DagwatchError) -> Verdict:
        self._end_attempt()
        match verdict := self._classify_unknown_listener(error) or self.classify(error):
            case Verdict.RETRY:
                self.status.cut_off(self, error)
            case Verdict.RETRY_QUIETLY:
                self.status.unattached(self, error)
            case Verdict.WAIT:
                self.status.settled(self)
            case Verdict.FATAL:
                self.status.fail(error)
        return verdict

    def _with_listener_advice(self, cause: DagwatchError) -> DagwatchError:
        """Add a remedy if an open cannot reach a broker that another broker has named."""
        settings, link = self.pool.settings, self._link
        is_named = link is not None and link.route.addresses != settings.addresses
        was_reached = self.connection is not None
        if self.status.has_opened or was_reached or not is_named or type(cause) is not ConnectError:
            return cause
        if settings.listener is None:
            advice = "if its address is an internal one, choose another with listener="
        else:  # a broker redirects to the internal address before it checks the name
            advice = f"also check that it advertises the listener {settings.listener!r}"
        explained = ConnectError(f"{cause}; {advice}")
        explained.__cause__ = cause.__cause__
        return explained

    def _classify_unknown_listener(self, error: DagwatchError) -> Verdict | None:
        """A broker refuses an unknown listener with the code of a segment that is still loading."""
        if not is_unknown_listener(error):
            return None
        if self.status.has_opened:  # the name has worked, so one broker is set up unlike the others
            return Verdict.RETRY
        error.retryable = False
        error.args = (f"{error}; give listener= a name from the brokers' advertisedListeners",)
        return Verdict.FATAL

    def _leave_a_stalled_broker(self, error: DagwatchError) -> None:
        """One that answers pings but does no work would hold us, although another might serve."""
        # For a segment, "not ready" is about its owner and not about the broker that was asked.
        not_ready = self.locate() is None and is_not_ready(error)
        link = self._link
        if link is None or not (link is self.pool.service or link.purpose is Purpose.LOOKUPS):
            return
        if not_ready or isinstance(error, RequestTimeoutError):
            self._stalls += 1
            if self._stalls % _TIMES_BEFORE_IT_IS_A_PATTERN == 0:
                link.try_another_address(error)

    def _try_again_later(self, cause: DagwatchError) -> Retry:
        retry = Retry(self._delays.take(), cause)
        self._timer = self.pool.timers.call_later(retry.delay, self.begin_attempt)
        return retry

    def _try_again_soon(self) -> None:
        if self._waits is None:
            rng = self.pool.settings.backoff.rng
            short = Backoff(initial=_FIRST_WAIT_SECONDS, maximum=_LONGEST_WAIT_SECONDS, rng=rng)
            self._waits = Delays(short)
        self._timer = self.pool.timers.call_later(self._waits.take(), self.begin_attempt)

    def _end_attempt(self) -> None:
        self._generation += 1
        self._timer.cancel()
        if self._steps is not None:
            self._steps.cancel()
        self._next_step = self._steps = None
        self.is_attached = False
        connection, self.connection = self.connection, None
        was_postponed, self._attach_is_postponed = self._attach_is_postponed, False
        if connection is not None and not was_postponed:
            self.detach(connection)

    def _move_to(self, link: Link | None) -> None:
        if link is self._link:
            return
        if self._link is not None:
            self._link.leave(self)
        self._link = link
        if link is not None:
            link.join(self)
