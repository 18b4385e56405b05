"""Opening a byte stream to an address, over TCP, TLS or a simulator's in-memory network.

Every failure is a ConnectError that names the address and, where the cause can be told, the remedy:
a certificate that is not trusted, say, or a URL that names the wrong port.
"""

import os
import socket
import ssl

import trio

from .._model.addresses import Address
from .._model.errors import ConnectError, DagwatchError
from .._protocol import in_memory
from .tcp import TcpStream

# A large write goes in pieces, so that its progress shows.
_PIECE_BYTES = 256 * 1024
# Buffers take bytes for a dead peer too, but at once and only until they are full. So a write
# shows life only if it had to wait, and is large enough that a busy loop is not why it did.
_SLOW_WRITE_BYTES, _SLOW_WRITE_SECONDS = 16 * 1024, 0.01

# OpenSSL's X509_V_ERR_ codes.
_OUT_OF_DATE = (9, 10)
_WRONG_NAME = (62, 64)

# How a TLS server answers plaintext.
_TLS_ALERT = b"\x15\x03"


async def dial(address: Address, context: ssl.SSLContext | None = None) -> trio.abc.Stream:
    """Connect to an address, with TLS if it asks for that. The caller sets the deadline."""
    assert address.is_tls == (context is not None)
    stream = await connect(address)
    if isinstance(stream, trio.SocketStream):
        stream = TcpStream(stream)
    return stream if context is None else await start_tls(stream, address, context)


async def connect(address: Address) -> trio.abc.Stream:
    """Open the connection alone, without TLS."""
    try:
        if not address.host.endswith(in_memory.HOST_SUFFIX):
            return await trio.open_tcp_stream(address.host, address.port)
        await trio.lowlevel.checkpoint()
        connect = in_memory.listeners.get((address.host, address.port))
        if connect is None:
            raise ConnectionRefusedError("no simulator is open there")
        stream: trio.abc.Stream = connect()
        return stream
    except OSError as error:
        raise ConnectError(
            f"cannot connect to {address}: {describe(error)}; "
            "check the address, and that the broker is running"
        ) from error
    except RuntimeError as error:
        # Resolving a name takes a thread, and a process that is at its limit can start none.
        raise ConnectError(
            f"cannot connect to {address}: cannot resolve its name: {error}"
        ) from error


def summarize_failures(failures: list[DagwatchError]) -> DagwatchError:
    """Make one error of several addresses' failures. It is retryable if any of them is."""
    summary = next((failure for failure in failures if failure.retryable), failures[0])
    if len(failures) > 1:
        summary.args = ("no address answered:\n  " + "\n  ".join(map(str, failures)),)
    return summary


def describe(error: BaseException) -> str:
    """The operating system's own words, from under the layers that trio wraps them in."""
    while True:
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        elif isinstance(error, ssl.SSLError):
            return describe_tls_error(error)
        elif error.__cause__:
            error = error.__cause__
        elif isinstance(error, socket.gaierror):  # its codes are not those of errno
            return str(error.strerror or error)
        elif isinstance(error, OSError) and error.errno:
            return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
        else:
            return str(error) or "the connection broke"


async def start_tls(
    stream: trio.abc.Stream, address: Address, context: ssl.SSLContext
) -> trio.abc.Stream:
    # "Compatible" spares the closing handshake, which a dead peer could hold up. Frames and HTTP
    # bodies carry their lengths, so a truncation shows anyway.
    secured = trio.SSLStream(
        stream, context, server_hostname=address.host.rstrip("."), https_compatible=True
    )
    try:
        await secured.do_handshake()
    except BaseException as error:
        await trio.aclose_forcefully(stream)
        if isinstance(error, trio.BrokenResourceError):
            raise ConnectError(_explain_tls_failure(error.__cause__, address)) from error
        raise
    return secured


def describe_tls_error(error: ssl.SSLError) -> str:
    words = (getattr(error, "reason", None) or "TLS failed").lower().replace("_", " ")
    if "alert" in words and ("certificate" in words or "unknown ca" in words):
        return f"{words}; it wants a client certificate from an authority that it trusts"
    return words


def _explain_tls_failure(cause: BaseException | None, address: Address) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        if cause.verify_code in _WRONG_NAME:
            remedy = "use a host name that the certificate lists, or add this one to it"
        elif cause.verify_code in _OUT_OF_DATE:
            remedy = "renew it, or check this machine's clock"
        else:
            remedy = "name the authority (CA) that signed it with ssl_context="
        fault = cause.verify_message.rstrip(".")
        return f"the certificate of {address} is not trusted: {fault}; {remedy}"
    if isinstance(cause, ssl.SSLError) and "alert" in (words := describe_tls_error(cause)):
        return f"{address} refused the TLS handshake: {words}"
    usual_port = 8443 if address.scheme == "https" else 6651
    return (
        f"{address} did not answer in TLS; use the broker's TLS port, usually {usual_port}, "
        f"or {address.plain_scheme}:// if this one is not encrypted"
    )


def with_port_advice(fault: str, address: Address, first_bytes: bytes) -> str:
    """Add a remedy to the failure of a first exchange, if the peer's first bytes suggest one."""
    if first_bytes.startswith(_TLS_ALERT):
        return f"{fault}; that port expects TLS, so use {address.tls_scheme}://"
    if first_bytes.startswith(b"HTTP/") and address.plain_scheme == "pulsar":
        usual_port = 6651 if address.is_tls else 6650
        return f"{fault}; that is an HTTP port, so use the broker's own, usually {usual_port}"
    if first_bytes or "client certificate" in fault:
        return fault
    # Pulsar hangs up without a word on any protocol that it does not expect.
    if address.plain_scheme == "http":
        advice = f"check that it is the HTTP port, usually {8443 if address.is_tls else 8080}"
    else:
        advice = "check that a broker serves that port"
    if address.is_tls:
        return f"{fault}; {advice}, and whether it wants a client certificate"
    return f"{fault}; {advice}, and use {address.tls_scheme}:// if it expects TLS"


class EndOfInputError(ConnectError):
    """The peer closed the connection."""


class KeptAliveStream(trio.abc.Stream):
    """A stream that notes progress in either direction, for the keepalive.

    It lies under both wires, so any byte counts as life, even one amid a large frame.
    It also raises at the end of the input, where trio-websocket's handshake would wait for ever.
    """

    def __init__(self, stream: trio.abc.Stream, address: Address) -> None:
        self.first_bytes = b""  # for `with_port_advice`
        self._stream, self.address = stream, address
        self.opened_at = self.written_at = trio.current_time()
        self._heard_at = self._drained_at = self.opened_at

    @property
    def alive_at(self) -> float:
        """When the peer last sent a byte, or made room for ours."""
        return max(self._heard_at, self._drained_at)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        try:
            data = await self._stream.receive_some(max_bytes)
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise self._lost(error) from error
        if not data:
            raise EndOfInputError(f"{self.address} closed the connection")
        self._heard_at = trio.current_time()
        if not self.first_bytes:
            self.first_bytes = bytes(data[:8])
        return bytes(data)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        whole = memoryview(data)
        try:
            for start in range(0, len(whole), _PIECE_BYTES):
                piece, began_at = whole[start : start + _PIECE_BYTES], trio.current_time()
                await self._stream.send_all(piece)
                self.written_at = trio.current_time()
                had_to_wait = self.written_at - began_at >= _SLOW_WRITE_SECONDS
                if had_to_wait and len(piece) >= _SLOW_WRITE_BYTES:
                    self._drained_at = self.written_at
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise self._lost(error) from error

    def send_nowait(self, data: bytes) -> bytes:
        """Write what can go without waiting, and return the rest. Only plain TCP takes any."""
        if not isinstance(self._stream, TcpStream):
            return data
        self.written_at = trio.current_time()
        return self._stream.send_nowait(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _lost(self, error: Exception) -> ConnectError:
        return ConnectError(f"lost the connection to {self.address}: {describe(error)}")
