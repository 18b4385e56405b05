"""Registers a subscription, without which a broker prunes sealed segments that it has not read."""

from contextlib import suppress
from typing import Literal

import tenacity
import trio

from .._admin.client import Admin
from .._model.errors import AdminError, DagwatchError
from .._model.layout import Layout
from .._model.log import log
from .._session.pool import ConnectionPool
from .._session.reconnect import Delays


class Registration:
    def __init__(
        self,
        pool: ConnectionPool,
        admin: Admin | None,
        subscription: str,
        mode: Literal["queue", "stream"],
    ) -> None:
        self._mode: Literal["queue", "stream"] = mode
        self._pool, self._admin, self._subscription = pool, admin, subscription
        self.obstacle: DagwatchError | None = None
        self._awaits_migration = False
        self._scope = trio.CancelScope()

    async def open(self, layout: Layout) -> None:
        """A failure fails the open. A classic topic has nothing to register with yet."""
        self._awaits_migration = layout.classic
        if layout.classic:
            return
        if self._pool.settings.fail_fast:
            await self._register(layout.topic)
        else:
            await self._register_patiently(layout.topic)

    def follow(self, layout: Layout) -> None:
        if self._awaits_migration and not layout.classic:
            self._awaits_migration = False
            self._pool.start_soon(lambda: self._register_in_the_background(layout.topic))

    def stop(self) -> None:
        self._scope.cancel()

    async def _register(self, topic: str) -> None:
        if self._admin is None:
            self._warn(topic, "pass admin_url to open_client")
        else:
            await self._admin.create_subscription(topic, self._subscription, mode=self._mode)

    @trio.lowlevel.enable_ki_protection
    async def _register_in_the_background(self, topic: str) -> None:
        with self._scope, suppress(DagwatchError):  # it has been logged
            await self._register_patiently(topic)

    async def _register_patiently(self, topic: str) -> None:
        def may_pass(error: BaseException) -> bool:
            if not isinstance(error, DagwatchError):
                return False
            self.obstacle = error
            self._warn(topic, error)
            return error.retryable or (isinstance(error, AdminError) and error.status == 500)

        delays = Delays(self._pool.settings.backoff)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(may_pass),
            wait=lambda _: delays.take(),
            sleep=trio.sleep,
        )
        await retrying(self._register, topic)
        self.obstacle = None

    def _warn(self, topic: str, why: object) -> None:
        log.warning(
            "the subscription %r to %s is not registered, so the broker may delete a sealed "
            "segment that it has not read; %s",
            self._subscription,
            topic,
            why,
        )
