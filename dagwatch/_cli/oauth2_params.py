"""The `authParams` of Pulsar's OAuth 2 plugin, turned into the library's `OAuth2`."""

import base64
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote_to_bytes

from .._net.auth.key_file import LOGIN_METHODS, KeyFile
from .._net.auth.oauth2 import OAuth2
from .credentials import ClientCertificate, make_ssl_context, trust

EXAMPLE = '{"privateKey": "file:///PATH", "issuerUrl": "https://...", "audience": "..."}'

# pulsar-client spells them in snake case, and people carry its parameters over.
_OTHER_SPELLINGS = {"private_key": "privateKey", "issuer_url": "issuerUrl"}


def oauth2_from(
    parameters: Mapping[str, object], path_of: Callable[[str], Path], cluster_ca: Path | None
) -> OAuth2:
    """Raises a ValueError that quotes no secret."""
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
        raise ValueError(f'authParams has no "privateKey"; write it like {EXAMPLE}')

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
        # Not by its path, which by a common slip is the key itself.
        raise ValueError(
            f"cannot read the file named by {called}: {error.strerror}; "
            "give a path, file:///PATH or data:application/json;base64,..."
        ) from None


def _issuer_context(
    given: Mapping[str, str], path_of: Callable[[str], Path], cluster_ca: Path | None
) -> ssl.SSLContext:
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
