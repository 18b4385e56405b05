"""Pulsar's `publishRate`, which refuses nothing and instead stops reading.

Each log has a token bucket that holds one second's worth of messages, and each message takes one
token. A broker stores all that it has read, so the bucket can go into debt. The broker then reads
nothing more from that connection until the debt is paid: no other producer's sends, no acks and no
pings.

A bucket is kept as one number, the time at which it holds exactly no tokens. Each message moves
that time on by 1 / rate. The bucket is in debt while the time lies in the future, and full when it
lies a second or more in the past.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from dagwatch._protocol import schema
from dagwatch._protocol.frames import Command

from .._model.names import without_partition


class _Limit:
    """One `publish_rate` block, with a token bucket for each log that it covers."""

    def __init__(self, where: str, rate: float) -> None:
        self._where, self._rate = where, rate
        self.lifted = trio.Event()
        # For each segment, the moment at which its bucket is empty and out of debt.
        self._paid_at: dict[str, float] = {}

    def covers(self, log_name: str) -> bool:
        path = log_name.partition("://")[2]
        return without_partition(path) == self._where or path.startswith(f"{self._where}/")

    def charge(self, log_name: str, messages: int) -> None:
        full = trio.current_time() - 1
        paid_at = max(self._paid_at.get(log_name, full), full)
        self._paid_at[log_name] = paid_at + messages / self._rate

    def is_in_debt(self, log_name: str) -> bool:
        return not self.lifted.is_set() and self._paid_at[log_name] > trio.current_time()

    async def wait_until_paid(self, log_name: str) -> None:
        while self.is_in_debt(log_name):
            with trio.move_on_at(self._paid_at[log_name]):
                await self.lifted.wait()


class PublishRates:
    """The publish rates that are in force in the cluster."""

    def __init__(self) -> None:
        self.limits: list[_Limit] = []

    @contextmanager
    def limiting(self, where: str, rate: float) -> Iterator[None]:
        """Limit a namespace, or a topic given by its path, until the block ends."""
        self.limits.append(limit := _Limit(where, rate))
        try:
            yield
        finally:
            self.limits.remove(limit)
            limit.lifted.set()


class Throttle:
    """Charges one connection's sends to the limits, and pauses its reader while in debt."""

    def __init__(self, rates: PublishRates) -> None:
        self._limits = rates.limits
        self._log_names: dict[int, str] = {}  # by producer id
        self._debts: dict[tuple[_Limit, str], None] = {}

    @property
    def is_paused(self) -> bool:
        return bool(self._debts)

    def note(self, command: Command) -> None:
        if isinstance(command, schema.Producer):
            self._log_names[command.producer_id] = command.topic
        elif isinstance(command, schema.CloseProducer):
            self._log_names.pop(command.producer_id, None)
        elif self._limits and isinstance(command, schema.Send):
            name = self._log_names.get(command.producer_id, "")
            for limit in self._limits:
                if limit.covers(name):
                    limit.charge(name, command.num_messages)
                    if limit.is_in_debt(name):
                        self._debts[limit, name] = None

    async def wait_until_resumed(self) -> None:
        for limit, name in self._debts:
            await limit.wait_until_paid(name)
        self._debts.clear()
