"""Runs dagwatch in a process that gevent has monkey-patched. Nothing else imports gevent.

Patching turns each new `threading.Thread` into a greenlet, which runs when the event loop of its
thread (gevent's "hub") switches to it. trio cannot run as a greenlet: it keeps its state per
thread, and it blocks in `epoll`. So the work is divided like this:

    the application's thread, with its hub         real threads, on unpatched primitives
    --------------------------------------         -------------------------------------
    callers, each waiting as a greenlet      <--   the I/O thread, with trio and the sockets
    logging, `on_event` and handlers               one short-lived thread for each host name
    token functions and OAuth 2 requests

All of the application's code stays on its own hub, where its sockets and locks are at home. The I/O
thread reaches that hub in one way only, through `_HubQueue`. It goes on sending and answering pings
while a greenlet keeps the hub busy.

trio takes five things from the patched modules, and the I/O thread gets the real one of each:

    sockets         `_SocketFactory`, through trio's hook for that
    getaddrinfo     `_Resolver`, likewise
    worker threads  none of trio's are used: see `_net.worker_threads`
    epoll, kqueue   gevent deletes them, and `_deleted_from_select` shows them to this thread alone
    an RLock        `_Unpatch` replaces it

That holds whether trio was imported before the patching or after, and the application goes on
seeing the patched modules.
"""

import _socket
import _thread
import os
import select
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import gevent
import gevent.event
import trio
from gevent import monkey
from gevent._hub_local import get_hub_if_exists

from .._net import worker_threads

INTERRUPTS = (gevent.Timeout, gevent.GreenletExit)

get_ident, _allocate_lock, _start_new_thread = monkey.get_original(
    "_thread", ["get_ident", "allocate_lock", "start_new_thread"]
)


# Waiting, on the application's side.


class _HubQueue:
    """Lets any thread have a function called by one hub."""

    def __init__(self, hub: Any) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        # The one kind of watcher that another thread may signal. It alone keeps no hub running.
        self._watcher = hub.loop.async_(ref=False)
        self._watcher.start(self._drain)

    def call_soon(self, function: Callable[[], object]) -> None:
        self._calls.append(function)
        with suppress(ValueError):  # the hub has been destroyed, and its greenlets with it
            self._watcher.send()

    def _drain(self) -> None:
        try:
            while self._calls:
                self._calls.popleft()()
        finally:
            if self._calls:  # Ctrl-C has come in between
                self._watcher.send()


_queues: WeakKeyDictionary[Any, _HubQueue] = WeakKeyDictionary()


def _queue_of(hub: Any) -> _HubQueue:
    if hub not in _queues:
        _queues[hub] = _HubQueue(hub)
    return _queues[hub]


class _GreenletLock:
    """A held lock. One greenlet waits for it while the others run, and any thread releases it."""

    def __init__(self, hub: Any) -> None:
        self._queue, self._released = _queue_of(hub), gevent.event.Event()

    def acquire(self, timeout: float) -> bool:
        return bool(self._released.wait(timeout))

    def release(self) -> None:
        self._queue.call_soon(self._released.set)


def held_lock() -> Any:
    """A lock that is already held, for the current greenlet to wait for."""
    hub = get_hub_if_exists()
    # A thread with no hub has no other greenlets. The hub itself, where a plain signal handler
    # usually finds itself, cannot switch away.
    if hub is not None and hub is not gevent.getcurrent():
        return _GreenletLock(hub)
    lock = _allocate_lock()
    lock.acquire()
    return lock


def is_blocking_all_threads() -> bool:
    """Whether threads are greenlets, and the caller is the hub that would have to run them."""
    return _threads_are_greenlets() and gevent.getcurrent() is get_hub_if_exists()


def _threads_are_greenlets() -> bool:
    return bool(monkey.is_module_patched("threading"))


# Real threads.


class NativeThread:
    """The part of a daemon `threading.Thread` that we use, as it was before the patching."""

    def __init__(self, run: Callable[[], object]) -> None:
        self.ident: int | None = None
        self._run, self._running = run, _allocate_lock()

    def start(self) -> None:
        self.ident = _start_new_thread(self._main, ())

    def join(self) -> None:
        """This blocks the hub, so it is only for a thread that is about to end."""
        with self._running:
            pass

    def _main(self) -> None:
        self.ident = get_ident()
        with self._running:
            try:
                self._run()
            finally:
                # Making a patched socket, as trio does to wake itself, gives a thread a hub.
                if (hub := get_hub_if_exists()) is not None:
                    hub.destroy(destroy_loop=True)


def _start_native_thread(function: Callable[[], object]) -> None:
    NativeThread(function).start()


# Running trio.


_is_io_thread = ContextVar("is_io_thread", default=False)


def trio_runner() -> Callable[[Callable[[], Awaitable[None]]], None]:
    """Call it where a client is opened. It returns what stands for `trio.run` on the I/O thread."""
    if not _threads_are_greenlets():
        return partial(_run_trio, _start_native_thread)
    if not (hub := gevent.get_hub()).main_hub:
        raise RuntimeError(
            "under gevent, open dagwatch's client in a greenlet of the main thread and not in a "
            "thread pool, whose hub would stop running the client's callbacks"
        )
    queue = _queue_of(hub)
    return partial(_run_trio, lambda function: queue.call_soon(partial(gevent.spawn, function)))


def _run_trio(start_worker: worker_threads.Starter, main: Callable[[], Awaitable[None]]) -> None:
    async def prepared_main() -> None:
        trio.socket.set_custom_socket_factory(_SocketFactory())
        trio.socket.set_custom_hostname_resolver(_Resolver())
        worker_threads.custom_starter.set(start_worker)
        await main()

    _is_io_thread.set(True)
    trio.run(prepared_main, instruments=[_Unpatch()])


def _deleted_from_select(name: str) -> Any:
    """The `__getattr__` of the module `select`, which Python asks only for names that it lacks."""
    if _is_io_thread.get() and monkey.is_object_patched("select", name):
        return monkey.get_original("select", name)
    raise AttributeError(f"module 'select' has no attribute {name!r}")


vars(select)["__getattr__"] = _deleted_from_select


class _Unpatch(trio.abc.Instrument):
    """Gives a real lock to `run_sync_soon`, which refuses gevent's. trio has no hook for that."""

    def before_run(self) -> None:
        trio.lowlevel.current_trio_token()._reentry_queue.lock = _thread.RLock()  # noqa: SLF001


class _Resolver(trio.abc.HostnameResolver):
    """Asks the system's resolver, in a real thread so that a busy hub delays no reconnect."""

    def __init__(self) -> None:
        self._limiter = trio.to_thread.current_default_thread_limiter()

    async def getaddrinfo(
        self, host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        look_up = partial(_socket.getaddrinfo, host, port, family, type, proto)
        with suppress(socket.gaierror):
            return look_up(flags | socket.AI_NUMERICHOST)
        return await worker_threads.run_with(
            _start_native_thread, partial(look_up, flags), self._limiter
        )

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        return await worker_threads.run_with(
            _start_native_thread, partial(_socket.getnameinfo, sockaddr, flags), self._limiter
        )


class _SocketFactory(trio.abc.SocketFactory):
    """Has trio open a `_Socket` wherever it would open one of its own."""

    def socket(
        self, family: int = socket.AF_INET, type: int = socket.SOCK_STREAM, proto: int = 0
    ) -> trio.socket.SocketType:
        return _Socket(_socket.socket(family, type, proto))


class _Socket(trio.socket.SocketType):
    """As much of a trio socket as it takes to connect, on the C type that gevent leaves alone.

    trio's own class takes the methods of `socket.socket` at import and the class at each use, so
    it fails if the patching comes in between. Once it is connected, a `TcpStream` takes it over.
    """

    def __init__(self, sock: _socket.socket) -> None:
        self._sock = sock
        sock.setblocking(False)

    @property
    def type(self) -> socket.SocketKind:
        return socket.SocketKind(self._sock.type)

    def setsockopt(self, *arguments: Any, **_: Any) -> None:
        self._sock.setsockopt(*arguments)

    async def connect(self, address: Any) -> None:
        await trio.lowlevel.checkpoint()
        try:
            self._sock.connect(address)
        except BlockingIOError:
            await trio.lowlevel.wait_writable(self._sock)
            if code := self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None

    def detach(self) -> int:
        return self._sock.detach()

    def close(self) -> None:
        if self._sock.fileno() != -1:
            trio.lowlevel.notify_closing(self._sock)
            self._sock.close()
