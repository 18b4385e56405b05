"""An actor on a host of its own, which consumes the input topic."""

import trio

from dagwatch._protocol import schema

from ..actor import Actor
from .host import Host, current_host


class Process(Actor):
    def __init__(self, run, name):
        super().__init__(run, name)
        self.host = Host(run.nursery, self._on_command)
        self.member_name = name  # which a successor may take over
        self.next_stall = 0
        self._pace = self.rng.choice([0, 0, 0.02, 0.3]) * run.plan.interval

    async def live(self, task_status=trio.TASK_STATUS_IGNORED):
        current_host.set(self.host)
        await super().live(task_status)

    def finish(self):
        super().finish()
        if self.object is not None:
            self.object.stop()

    def on_event(self, event):
        if not self.host.is_dead:
            super().on_event(event)

    async def pause(self, seconds):
        self.object.pause()
        await trio.sleep(seconds)
        self.object.resume()

    def _options(self):
        rng = self.rng
        return {
            "name": self.member_name,
            "max_buffer_bytes": rng.choice([2000, 8000, 2**25, 2**25]),
            "max_poll_interval": rng.choice([3, 300]) if "stall" in self.run.plan.faults else 300,
        }

    def _on_command(self, command):
        if not isinstance(command, schema.Ping | schema.Pong):
            self.run.trace_command(self.name, command)

    async def _labour(self):
        stall, self.next_stall = self.next_stall, 0
        if seconds := stall + self._pace * self.rng.random() * (not self.run.is_calm):
            await trio.sleep(seconds)
