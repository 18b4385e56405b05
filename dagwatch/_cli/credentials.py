"""Turns token files, certificates and OAuth 2 parameters into `token` and `ssl_context`.

No error from here quotes a secret, or a path that may be a secret given in the wrong place.
"""

import base64
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote_to_bytes

import click

from .._model.errors import AuthError
from .._net.auth.key_file import LOGIN_METHODS, KeyFile
from .._net.auth.oauth2 import OAuth2
from .._net.auth.tokens import Token, TokenOption
from .input import read_text

OAUTH2_EXAMPLE = '{"privateKey": "file:///PATH", "issuerUrl": "https://...", "audience": "..."}'

# pulsar-client spells them in snake case, and people carry its parameters over.
_OTHER_SPELLINGS = {"private_key": "privateKey", "issuer_url": "issuerUrl"}


@dataclass(frozen=True, slots=True)
class ClientCertificate:
    """The PEM files with which a client proves who it is in the TLS handshake."""

    certificate: Path
    key: Path


def checked_token(text: str, called: str) -> str:
    """Return the token in `text`, or raise a usage error that names its source as `called`."""
    try:
        return Token.parse(text).reveal()
    except ValueError as fault:
        raise click.UsageError(f"{called} {fault}; it must hold just the token") from None


def token_from_file(path: Path, called: str) -> TokenOption:
    """Return a `token` option that reads the file again whenever a token is needed.

    The file is also read now, so that a mistake shows at once.
    """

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
        _load_client_certificate(identity, context)
    return context


def trust(path: Path, context: ssl.SSLContext | None = None) -> ssl.SSLContext:
    """Add a CA file's authorities to `context`, or make a context that trusts only those."""
    # OpenSSL takes only ASCII, and no indentation. Bundles have comments in any language.
    lines = read_text(path, f"the CA file {path}").encode("ascii", "ignore").decode().splitlines()
    pem = "\n".join(filter(None, map(str.strip, lines)))
    try:
        if pem:  # empty data would make the context trust the system's authorities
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


def _load_client_certificate(identity: ClientCertificate, context: ssl.SSLContext) -> None:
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


def oauth2_from(
    parameters: Mapping[str, object], path_of: Callable[[str], Path], cluster_ca: Path | None
) -> OAuth2:
    """Build an `OAuth2` from the `authParams` of Pulsar's OAuth 2 plugin, or raise ValueError.

    `path_of` resolves a path as `client.conf` writes it, and `cluster_ca` is the brokers' CA file.
    """
    given = {}
    for name, value in parameters.items():
        if isinstance(value, list | dict):
            raise ValueError(f'"{name}" in authParams must be a string')
        if value is not None and (text := str(value).strip()):
            given[_OTHER_SPELLINGS.get(name, name)] = text
    if given.get("type", "client_credentials") != "client_credentials":
        raise ValueError('"type" in authParams must be client_credentials')
    if given.get("tokenEndpointAuthMethod", LOGIN_METHODS[0]).lower() not in LOGIN_METHODS:
        raise ValueError(
            f'"tokenEndpointAuthMethod" in authParams must be {" or ".join(LOGIN_METHODS)}; '
            "for another, fetch a token and give --token-file"
        )
    if "privateKey" not in given:
        raise ValueError(f'authParams has no "privateKey"; write it like {OAUTH2_EXAMPLE}')

    key, file = _read_key(given["privateKey"], path_of)
    if (issuer_url := given.get("issuerUrl", key.issuer_url)) is None:
        raise ValueError(f'authParams has no "issuerUrl", and {key.name} has no "issuer_url"')
    if metadata_path := given.get("wellKnownMetadataPath"):
        if "/.well-known/" not in (metadata_path := "/" + metadata_path.lstrip("/")):
            raise ValueError('"wellKnownMetadataPath" in authParams must start with /.well-known/')
        issuer_url = issuer_url.rstrip("/") + metadata_path
    is_tls = issuer_url.lower().startswith("https:")
    context = _issuer_context(given, path_of, cluster_ca) if is_tls else None
    return OAuth2._from_key(
        key, file, issuer_url, given.get("audience"), given.get("scope"), context
    )


def _read_key(location: str, path_of: Callable[[str], Path]) -> tuple[KeyFile, Path | None]:
    """Read the key at a path or in a `data:` URL. Also return its file, if it has one."""
    called = '"privateKey" in authParams'
    if location.startswith("data:"):
        kind, _, payload = location.partition(",")
        data = unquote_to_bytes(payload)
        if kind.lower().endswith(";base64"):
            digits = b"".join(data.split()).rstrip(b"=")
            try:
                data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
            except ValueError:
                raise ValueError(f"the data of {called} is not valid base64") from None
        return KeyFile.parse(data, f"the data of {called}"), None
    file = path_of(location).absolute()
    try:
        return KeyFile.read(file), file
    except OSError as error:
        # The path is not quoted, since a common slip is to give the key itself.
        raise ValueError(
            f"cannot read the file named by {called}: {error.strerror}; "
            "give a path, file:///PATH or data:application/json;base64,..."
        ) from None


def _issuer_context(
    given: Mapping[str, str], path_of: Callable[[str], Path], cluster_ca: Path | None
) -> ssl.SSLContext:
    """Make the TLS context for requests to the issuer."""
    certificate, key = given.get("tlsCertFile"), given.get("tlsKeyFile")
    if bool(certificate) != bool(key):
        raise ValueError('set both "tlsCertFile" and "tlsKeyFile" in authParams, or neither')
    identity = None
    if certificate and key:
        identity = ClientCertificate(path_of(certificate), path_of(key))
    if own_ca := given.get("trustCertsFilePath"):
        return make_ssl_context(path_of(own_ca), identity)
    # The issuer may be a public one, or share the cluster's private authority.
    context = make_ssl_context(None, identity)
    if cluster_ca is not None:
        trust(cluster_ca, context)
    return context
