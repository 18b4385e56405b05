"""`on_event`, called on the caller's side."""

import queue
import threading

from .._model.events import Event
from .._model.log import log
from .._session.settings import EventHandler


def deliver(on_event: EventHandler, event: Event) -> None:
    try:
        on_event(event)
    except Exception:
        log.exception("on_event raised on %s", type(event).__name__)


class EventThread:
    """Blocking code has no loop to call back on. Here a slow handler delays only later events."""

    def __init__(self, on_event: EventHandler) -> None:
        self._on_event = on_event
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="dagwatch-events", daemon=True)

    def __call__(self, event: Event) -> None:
        self._events.put(event)

    def start(self) -> None:
        self._thread.start()

    def finish(self, patience: float) -> None:
        self._events.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(patience)

    def _run(self) -> None:
        for event in iter(self._events.get, None):
            deliver(self._on_event, event)
