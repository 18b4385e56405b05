"""One client connection, as the command handlers see it."""

from collections import deque
from functools import partial

import trio

from dagwatch._protocol.codes import ServerError
from dagwatch._protocol.frames import Command, Frame

from .._model.errors import RefusalError, ViolationError
from .._model.log import Log
from .._model.names import split_name, without_partition
from .command_faults import PUSHES_AND_RECEIPTS
from .deployment import Deployment


class Peer:
    """The client at the other end: a queue of commands for it, and the broker that it reached.

    `send` never waits, so handlers and the model can stay synchronous.
    """

    def __init__(self, deployment: Deployment, broker: int, scheme: str) -> None:
        self.deployment, self.cluster, self.broker = deployment, deployment.cluster, broker
        self.address = self.version = ""
        self.accepts_entry_metadata = False
        self.is_closing = False
        # Whether the network drops all that passes between the two.
        self.is_silent = False
        # The first layout of a watch is a reply and not a push, so `delay` and `drop` spare it.
        self.is_opening_a_watch = False
        self.scheme = scheme
        self._output: deque[Frame] = deque()
        self._idle_writer = trio.lowlevel.ParkingLot()

    def send(self, command: Command, entry: bytes = b"") -> None:
        """Queue a command for the client, unless a test delays or drops its kind."""
        kind = PUSHES_AND_RECEIPTS.get(type(command))
        if kind is None or (kind == "layouts" and self.is_opening_a_watch):
            self._queue(Frame(command, entry))
        else:
            self.deployment.command_faults.pass_on(kind, partial(self._queue, Frame(command)))

    def send_and_close(self, command: Command) -> None:
        """Queue a last command, and close the connection once it has been written."""
        self.send(command)
        self.is_closing = True

    async def wait_for_output(self) -> deque[Frame]:
        """Wait for queued frames and take them all. Raises EOFError when it is time to close."""
        while not self._output:
            if self.is_closing:
                raise EOFError
            await self._idle_writer.park()
        output, self._output = self._output, deque()
        return output

    def url_of(self, broker: int, listener: str = "") -> str:
        """A broker's URL on the wire that this client uses.

        It has the plaintext scheme even over TLS, as Pulsar gives it.
        """
        return f"{self.scheme}://{self._advertised(broker, listener).partition('://')[2]}"

    def tls_url_of(self, broker: int, listener: str = "") -> str | None:
        """A broker's URL with its TLS scheme, or None if it does not speak TLS."""
        url = self._advertised(broker, listener)
        return None if url.startswith(f"{self.scheme}://") else url

    def owned_log(self, name: str, *, create_classic: bool) -> Log:
        """The log of that name. Raises RefusalError unless this broker can serve it now."""
        scheme, path = parse_or_close(name)
        if scheme == "topic":
            self.deployment.report(f"clients attach to segments, never to {name} itself")
            raise _not_served_here(name)
        classic = without_partition(path)
        if (
            scheme == "persistent"
            and create_classic
            and classic not in self.cluster.classic_partitions
        ):
            self.cluster.create_classic(classic, 0)
            # A lookup of a missing topic names the broker that was asked, so that one owns it.
            self.cluster.logs[f"persistent://{classic}"].owner = self.broker
        log = self.cluster.logs.get(f"{scheme}://{path}")
        if log is None:
            raise RefusalError(ServerError.TopicNotFound, f"Topic {name} does not exist")
        if log.owner != self.broker:
            raise _not_served_here(name)
        if log.storage_failures:
            reason = f"The ledgers of {name} cannot be opened: Bookie handle is not available"
            raise RefusalError(ServerError.PersistenceError, reason)
        return log

    def _advertised(self, broker: int, listener: str) -> str:
        urls = self.deployment.listeners[listener] if listener else self.deployment.internal_urls
        return urls[broker][self.scheme]

    def _queue(self, frame: Frame) -> None:
        self._output.append(frame)
        self._idle_writer.unpark()


def _not_served_here(name: str) -> RefusalError:
    reason = f"{name} is not served by this instance. Please redo the lookup"
    return RefusalError(ServerError.ServiceNotReady, reason)


def parse_or_close(name: str) -> tuple[str, str]:
    """Split a topic's name. An invalid one is a violation, which closes the connection."""
    try:
        return split_name(name)
    except ValueError as error:
        raise ViolationError(str(error)) from None
