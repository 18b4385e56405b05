"""The TLS handshake, and what its failures mean."""

import ssl

import trio

from .._model.addresses import Address
from .._model.errors import ConnectError

# OpenSSL's X509_V_ERR_ codes.
_OUT_OF_DATE = (9, 10)
_WRONG_NAME = (62, 64)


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
            raise ConnectError(_explain(error.__cause__, address)) from error
        raise
    return secured


def describe_tls_error(error: ssl.SSLError) -> str:
    words = (getattr(error, "reason", None) or "TLS failed").lower().replace("_", " ")
    if "alert" in words and ("certificate" in words or "unknown ca" in words):
        return f"{words}; it wants a client certificate from an authority that it trusts"
    return words


def _explain(cause: BaseException | None, address: Address) -> str:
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
