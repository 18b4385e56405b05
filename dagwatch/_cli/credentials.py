"""Token files and certificate files, turned into the library's `token` and `ssl_context`."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import click

from .._model.errors import AuthError
from .._net.auth.tokens import Token, TokenOption
from .saved_text import read_text


@dataclass(frozen=True, slots=True)
class ClientCertificate:
    certificate: Path
    key: Path


def checked_token(text: str, called: str) -> str:
    try:
        return Token.parse(text).reveal()
    except ValueError as fault:
        raise click.UsageError(f"{called} {fault}; it must hold just the token") from None


def token_from_file(path: Path, called: str) -> TokenOption:
    """Read now, so that a mistake shows at once, and again whenever a token is needed."""

    def read() -> str:
        return checked_token(read_text(path, called), called)

    def read_again() -> str:
        try:
            return read()
        except click.UsageError as error:  # it may be in the middle of being replaced
            raise AuthError(error.message) from None

    first = read()
    return read_again if path.is_file() else first  # a pipe can be read only once


def make_ssl_context(ca_file: Path | None, identity: ClientCertificate | None) -> ssl.SSLContext:
    context = ssl.create_default_context() if ca_file is None else trust(ca_file)
    if identity is not None:
        _present(identity, context)
    return context


def trust(path: Path, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    """Add a file's authorities to a context, or make one that trusts only those."""
    # OpenSSL takes only ASCII, and no indentation. Bundles have comments in any language.
    lines = read_text(path, f"the CA file {path}").encode("ascii", "ignore").decode().splitlines()
    pem = "\n".join(filter(None, map(str.strip, lines)))
    try:
        if pem:  # with none, the system's authorities would be trusted
            if context is None:
                return ssl.create_default_context(cadata=pem)
            context.load_verify_locations(cadata=pem)
            return context
    except ssl.SSLError:
        pass
    raise click.UsageError(
        f"the CA file {path} holds no certificate in PEM form, or a damaged one; "
        "a DER file can be converted with `openssl x509 -inform der`"
    )


def _present(identity: ClientCertificate, context: ssl.SSLContext) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise click.UsageError(
            f"the key {identity.key} is encrypted; decrypt it with `openssl pkey`"
        )

    both = f"the client certificate {identity.certificate} with the key {identity.key}"
    try:
        context.load_cert_chain(identity.certificate, identity.key, refuse_to_prompt)
    except ssl.SSLError:
        raise click.UsageError(
            f"cannot use {both}; they must be PEM files in ASCII, and belong together"
        ) from None
    except OSError as error:
        raise click.UsageError(f"cannot read {both}: {error.strerror}") from None
