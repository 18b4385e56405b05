"""A session: something that is set up at a broker, and set up again whenever the broker loses it.

A watch, a group membership, and the producer or consumer of one segment are sessions. Each kind
says where it belongs (`locate`), how to set itself up there (`attach`), how to let go (`detach`)
and what an error means (`classify`). The steps of an *attempt* are here, and are the same for the
first one as for every reconnect:

    begin_attempt -> look up the owner -> attach -> attached -> served
         ^                  |               |          |          |
         +------ delay -----+--- refused, or the connection is lost

`reconnect.py` has the rule for the delays, and `lookup.py` reads the answers to lookups.

A session has no task: it is driven by calls from its link, from timers and from the connection's
reader. From `start` to `stop` it is a user of exactly one link. When an attempt ends, `detach`
undoes its `attach`, and any reply to it that comes later is dropped.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ClassVar

import trio

from .._model.errors import ConnectError, DagwatchError, ProtocolError, RequestTimeoutError
from .._model.log import log
from .._net.connection import Connection, Purpose
from .._net.requests import ReplyT, timeout_error
from .._net.timers import Timer
from .._protocol import schema
from .._protocol.frames import Command
from .._protocol.refusals import is_not_ready, is_unknown_listener
from .link import Link
from .lookup import OwnerLookup, Route, blame_listener_name
from .pool import ConnectionPool
from .reconnect import Retry, SessionRetries, Verdict, default_verdict
from .status import Status

# Attaching can take several requests, each of which queues anew on a busy connection.
_ROUND_TRIPS_TO_ATTACH = 8


class Session(ABC):
    """The base of every kind of session. It reports to the `status` of the resource that owns it.

    `about` names it in messages, such as "segment 3 of topic://public/default/orders".
    """

    # Whether it sends messages, for which a broker may stop reading its whole connection.
    publishes: ClassVar[bool] = False

    def __init__(self, pool: ConnectionPool, status: Status, about: str) -> None:
        self.pool, self.status, self.about = pool, status, about
        self.connection: Connection | None = None  # set while it is attaching or attached
        self.is_attached = False
        # When its last wait after a failure began, and when it ended. The status writes it.
        self.last_wait: tuple[float, float] | None = None
        self._link: Link | None = None
        # What the attempt does next, as soon as `_link` has a connection.
        self._next_step: Callable[[Connection], None] | None = None
        self._retries = SessionRetries(pool.settings.backoff)
        # One at a time: the delay before an attempt, the deadline to attach, or `served_after`.
        self._timer = Timer()
        self._task_scope: trio.CancelScope | None = None  # of `run_in_attempt`
        self._closing_on: list[Connection] = []  # once for each unanswered close
        self._attach_is_postponed = False
        self._generation = 0  # it rises whenever an attempt ends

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
        """Decide what follows an error. The attempt has ended already, and `detach` has run."""
        return default_verdict(retryable=error.retryable, fails_fast=self.status.fails_fast)

    # What a subclass, or the resource that owns the session, may call.

    @property
    def backpressure(self) -> str | None:
        """A sentence for `waiting_for` if the broker is not reading this session's sends."""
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
        """Begin the first attempt. A session that was stopped may be started again."""
        self.status.note_unattached(self)
        self.begin_attempt()

    def stop(self) -> None:
        """Detach, and make no further attempt. It may be repeated."""
        self._end_attempt()
        self._retries.reset_waits()
        self._move_to(None)
        if self.publishes:
            self.pool.slots.release(self.status.topic, self)
        self.status.note_resolved(self)

    def attached(self) -> None:
        """Report that the broker has accepted the session. That ends its outage, if it had one."""
        if self.connection is not None and not self.is_attached:
            self.is_attached = True
            self._retries.reset_waits()
            self._timer.cancel()
            self.status.note_resolved(self)

    def served(self) -> None:
        """Report that the broker has done what the session is for, which resets the delays.

        It implies `attached`. `reconnect.py` says what counts as served.
        """
        if self.connection is not None and self._link is not None:
            self._retries.note_served()
            self._link.redial.note_served()
            self.attached()

    def served_after(self, seconds: float) -> None:
        """Count as served if the attachment lasts this long."""
        self._timer = self.pool.timers.call_later(seconds, self.served)

    def refused(self, error: DagwatchError) -> None:
        """End this attempt because of an error, and act on the verdict of `classify`."""
        verdict = self._apply_verdict(error)
        if self._link is None:  # the session has stopped, by itself or by a fatal error
            return
        if verdict is Verdict.WAIT:
            log.debug("%s waits: %s", self.about, error)
            self._timer = self.pool.timers.call_later(self._retries.next_wait(), self.begin_attempt)
        else:
            retry = self._try_again_later(error)
            log.info("retrying %s in %.2f s: %s", self.about, retry.delay, error)
            self.status.note_retry(self, retry)
            self._leave_a_stalled_broker(error)

    def restart(self, why: str) -> None:
        """Attach again after a delay, for a routine reason such as a segment that has moved.

        That is no outage, unless it keeps happening before the session is served.
        """
        if self.connection is None:
            return
        if self._retries.count_restart():
            self.refused(ConnectError(f"{self.about} keeps being closed: {why}"))
        else:
            log.debug("restarting %s: %s", self.about, why)
            self._end_attempt()
            self.status.note_unattached(self, cause := ConnectError(why))
            self._try_again_later(cause)

    def redirect(self, route: Route) -> None:
        """Go on with this attempt by attaching at another broker, without a delay or a lookup."""
        link = self._link_to_attach_on(route)
        self._end_attempt()
        self._continue_on(link, self._attach)

    def request(
        self,
        connection: Connection,
        command: Command,
        expected: type[ReplyT],
        on_reply: Callable[[ReplyT], None],
        on_error: Callable[[DagwatchError], None] | None = None,
    ) -> None:
        """Send a request that belongs to this attempt, and drop its outcome if the attempt ends.

        An error goes to `on_error`, or by default to `refused`.
        """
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
        """Run `steps` in a task that is cancelled when this attempt ends.

        It is for an attach that takes several requests. An error that it raises goes to `refused`.
        """
        scope = self._task_scope = trio.CancelScope()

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
        """Send a closing command, and call `then` on any outcome. The resource awaits that."""

        def on_outcome(_: object) -> None:
            self.status.count_closes(-1)
            self._closing_on.remove(connection)
            if then:
                then()
            if self._attach_is_postponed:
                self._attach_once_closed()
            self.status.wake()

        self.status.count_closes(1)
        self._closing_on.append(connection)
        connection.request(command, f"closing {self.about}", schema.Success, on_outcome)

    # What its link calls.

    def begin_attempt(self) -> None:
        self._end_attempt()
        name = self.locate()
        first_step = self._attach if name is None else partial(self._begin_lookup, name)
        self._continue_on(self.pool.service, first_step)

    def link_opened(self, connection: Connection) -> None:
        step, self._next_step = self._next_step, None
        if step:
            step(connection)

    def link_failed(self, cause: DagwatchError) -> None:
        # While opening, a broker that cannot even be dialled suggests a wrong listener.
        if self._link is not None and self.connection is None and not self.status.has_opened:
            cause = self.pool.lookup_service.with_listener_advice(cause, self._link.route)
        self._apply_verdict(cause)

    def link_retries(self, retry: Retry) -> None:
        self.status.note_retry(self, retry)

    # The steps of an attempt.

    def _continue_on(self, link: Link, step: Callable[[Connection], None]) -> None:
        """Move to a link, and take the next step as soon as that has a connection."""
        self._move_to(link)
        self._next_step = step
        if link.connection is not None:
            self.link_opened(link.connection)
        elif self.status.fails_fast:
            link.redial.dial_now()
        elif link.failure is not None:
            self.status.note_disconnected(self, link.failure)

    def _begin_lookup(self, name: str, _: Connection) -> None:
        # An attempt waits for the service link even if lookups have a link of their own, so that
        # an outage has only one series of retries to report.
        lookup = OwnerLookup(self.pool.lookup_service, name)
        self._continue_on(self.pool.lookups, partial(self._look_up, lookup))

    def _look_up(self, lookup: OwnerLookup, via: Connection) -> None:
        def on_reply(reply: schema.LookupResponse) -> None:
            if self._link is not None and self._link.purpose is Purpose.LOOKUPS:
                self._link.redial.note_served()
            try:
                route = lookup.follow(reply)
            except ValueError as error:
                fault = f"{via.address} named no owner for {lookup.name}: {error}"
                self.refused(ProtocolError(fault))
                return
            if lookup.has_found_owner:
                self._continue_on(self._link_to_attach_on(route), self._attach)
            else:
                self._continue_on(self.pool.link_to(route), partial(self._look_up, lookup))

        self.request(via, lookup.command(), schema.LookupResponse, on_reply)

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
        # If a broker reads a producer's close and its new PRODUCER together, it finds the name
        # still in use. So a producer waits for the answer to its close.
        assert self.connection is not None
        self._attach_is_postponed = self.publishes and self.connection in self._closing_on
        if not self._attach_is_postponed:
            self.attach(self.connection)

    def _give_up_attaching(self) -> None:
        assert self.connection is not None
        timeout = self.pool.settings.request_timeout
        self.refused(timeout_error(self.connection.address, self.about, timeout))

    def _apply_verdict(self, error: DagwatchError) -> Verdict:
        """End the attempt, classify its error, and tell the status."""
        self._end_attempt()
        match verdict := self._classify_unknown_listener(error) or self.classify(error):
            case Verdict.RETRY:
                self.status.note_disconnected(self, error)
            case Verdict.RETRY_QUIETLY:
                self.status.note_unattached(self, error)
            case Verdict.WAIT:
                self.status.note_resolved(self)
            case Verdict.FATAL:
                self.status.fail(error)
        return verdict

    def _classify_unknown_listener(self, error: DagwatchError) -> Verdict | None:
        if not is_unknown_listener(error):
            return None
        if self.status.has_opened:  # the name has worked, so one broker is set up unlike the others
            return Verdict.RETRY
        blame_listener_name(error)
        return Verdict.FATAL

    def _leave_a_stalled_broker(self, error: DagwatchError) -> None:
        """Move the service URL's link on, if its broker answers pings but keeps doing no work."""
        # For a segment, "not ready" is about its owner and not about the broker that was asked.
        not_ready = self.locate() is None and is_not_ready(error)
        link = self._link
        if link is None or not (link is self.pool.service or link.purpose is Purpose.LOOKUPS):
            return
        if (not_ready or isinstance(error, RequestTimeoutError)) and self._retries.count_stall():
            link.try_another_address(error)

    def _try_again_later(self, cause: DagwatchError) -> Retry:
        retry = Retry(self._retries.next_delay(), cause)
        self._timer = self.pool.timers.call_later(retry.delay, self.begin_attempt)
        return retry

    def _end_attempt(self) -> None:
        self._generation += 1
        self._timer.cancel()
        if self._task_scope is not None:
            self._task_scope.cancel()
        self._next_step = self._task_scope = None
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
