"""Reads `client.conf`, the Java properties file that Pulsar's own tools are configured with.

A setting is checked only when a command needs it. So a file that asks for something dagwatch lacks
still serves wherever a flag outranks that setting, or the command has no use for it.
"""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import click
import javaproperties

from .._net.auth.tokens import TokenOption
from .credentials import (
    OAUTH2_EXAMPLE,
    ClientCertificate,
    checked_token,
    oauth2_from,
    token_from_file,
)
from .input import read_text

BROKER_URL_KEY, ADMIN_URL_KEY = "brokerServiceUrl", "webServiceUrl"
LISTENER_KEY = "listenerName"

_PLUGINS = "org.apache.pulsar.client.impl.auth."
TOKEN_PLUGIN = f"{_PLUGINS}AuthenticationToken"
_TLS_PLUGIN = f"{_PLUGINS}AuthenticationTls"
_OAUTH2_PLUGIN = f"{_PLUGINS}oauth2.AuthenticationOAuth2"
_NO_PLUGIN = ("", f"{_PLUGINS}AuthenticationDisabled")
# A file with none of these keys is taken to be some other file.
_IDENTIFYING_KEYS = {
    BROKER_URL_KEY,
    ADMIN_URL_KEY,
    LISTENER_KEY,
    "serviceUrl",
    "authPlugin",
    "tlsTrustCertsFilePath",
}


class ClientConf:
    """The settings of one `client.conf`. With no path, it sets nothing.

    Each method raises a usage error that names the file if its setting cannot be honoured.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._settings = {} if path is None else _read_settings(path)

    def url(self, key: str) -> str | None:
        older = self._get("serviceUrl")  # the older key, which holds either kind of URL
        fits = older.lower().startswith("http") == (key == ADMIN_URL_KEY)
        return self._without_comment(key, self._get(key) or (older if fits else ""))

    def listener(self) -> str | None:
        return self._without_comment(LISTENER_KEY, self._get(LISTENER_KEY))

    def require_no_proxy(self) -> None:
        if self._get("proxyServiceUrl"):
            raise self._refuse(
                "proxyServiceUrl is set, and dagwatch cannot route by SNI; "
                f"remove it, and name the brokers in {BROKER_URL_KEY}"
            )

    def token(self, ca_file: Path | None) -> TokenOption | None:
        """Return the `token` option that `authPlugin` and `authParams` describe, if any.

        `ca_file` is the value of `--ca-file`, which an OAuth 2 issuer may be trusted by.
        """
        plugin, parameters = self._get("authPlugin"), self._get("authParams")
        if plugin in (*_NO_PLUGIN, _TLS_PLUGIN):
            return None
        if plugin == _OAUTH2_PLUGIN:
            return self._oauth2(ca_file)
        if plugin != TOKEN_PLUGIN:
            raise self._refuse(
                f"authPlugin must be {TOKEN_PLUGIN}, {_OAUTH2_PLUGIN} or {_TLS_PLUGIN}; "
                "for another plugin, fetch a token and give --token-file"
            )
        if parameters.startswith("file:"):
            path = self._path(parameters)
            return token_from_file(path, f"the token file {path}")
        called = f"authParams in {self.path}"
        if parameters.startswith("{"):
            return checked_token(self._parameters().get("token", ""), f'"token" of {called}')
        if parameters.startswith("env:"):
            variable = os.environ.get(parameters.removeprefix("env:"), "")
            return checked_token(variable, f"the variable named by {called}")
        return checked_token(parameters.removeprefix("token:"), called)

    @property
    def logs_in_by_certificate(self) -> bool:
        return self._get("authPlugin") == _TLS_PLUGIN

    def ca_file(self) -> Path | None:
        if self._is_on("tlsAllowInsecureConnection"):
            raise self._refuse(
                "tlsAllowInsecureConnection is true, and dagwatch always verifies the broker; "
                "set it to false, or name the broker's authority (CA) with --ca-file"
            )
        if self._is_on("useKeyStoreTls") and self._get("tlsTrustStorePath"):
            raise self._refuse(
                "tlsTrustStorePath names a Java key store, which dagwatch cannot read; "
                "export it with `keytool -exportcert -rfc`, and give --ca-file"
            )
        return self._trusted_file()

    def client_certificate(self) -> ClientCertificate | None:
        if self._is_on("useKeyStoreTls") and self._get("tlsKeyStorePath"):
            raise self._refuse(
                "tlsKeyStorePath names a Java key store, which dagwatch cannot read; "
                "export it as PEM, and set tlsCertificateFilePath and tlsKeyFilePath instead"
            )
        if self.logs_in_by_certificate:
            parameters = self._parameters()
            certificate, key = parameters.get("tlsCertFile"), parameters.get("tlsKeyFile")
            if not (certificate and key):
                raise self._refuse("authParams must be like tlsCertFile:PATH,tlsKeyFile:PATH")
        else:
            certificate, key = self._get("tlsCertificateFilePath"), self._get("tlsKeyFilePath")
            if not (certificate or key):
                return None
            if not (certificate and key):
                raise self._refuse("set both tlsCertificateFilePath and tlsKeyFilePath, or neither")
        return ClientCertificate(self._path(certificate), self._path(key))

    def _trusted_file(self) -> Path | None:
        path = self._get("tlsTrustCertsFilePath")
        return self._path(path) if path else None

    def _oauth2(self, ca_file: Path | None) -> TokenOption:
        if not self._get("authParams").startswith("{"):
            raise self._refuse(
                f"authParams must be JSON with no quotes around it, like {OAUTH2_EXAMPLE}"
            )
        try:
            return oauth2_from(self._all_parameters(), self._path, ca_file or self._trusted_file())
        except (ValueError, ModuleNotFoundError) as error:
            raise self._refuse(str(error)) from None

    def _without_comment(self, key: str, value: str) -> str | None:
        if " #" in value.expandtabs():
            raise self._refuse(f"a comment follows {key}; give it a line of its own")
        return value or None

    def _parameters(self) -> dict[str, str]:
        return {k: v for k, v in self._all_parameters().items() if isinstance(v, str)}

    def _all_parameters(self) -> dict[str, Any]:
        """Parse `authParams` in either of Pulsar's spellings: `a:1,b:2`, or a JSON object."""
        text = self._get("authParams")
        if not text.startswith("{"):
            pairs = (pair.partition(":") for pair in text.split(","))
            return {name.strip(): value.strip() for name, _, value in pairs}
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError):
            raise self._refuse("authParams starts like JSON, and is not valid JSON") from None

    def _path(self, text: str) -> Path:
        if text.startswith("file:"):
            text = unquote(text.removeprefix("file:").removeprefix("//"))
        if not text.isprintable():
            raise self._refuse("a path holds a control character; write each backslash twice")
        return Path(os.path.expanduser(text))

    def _get(self, key: str) -> str:
        return self._settings.get(key, "").strip()

    def _is_on(self, key: str) -> bool:
        return self._get(key).lower() == "true"

    def _refuse(self, why: str) -> click.UsageError:
        return click.UsageError(f"{self.path}: {why}")


def _read_settings(path: Path) -> dict[str, str]:
    try:
        settings = javaproperties.loads(read_text(path, str(path)))
    except ValueError:  # its message would quote the line, which may hold a secret
        raise click.UsageError(f"{path} has a bad \\u escape; write each backslash twice") from None
    if _IDENTIFYING_KEYS.isdisjoint(settings):
        raise click.UsageError(
            f"{path} is not a client.conf; "
            f"that has lines such as {BROKER_URL_KEY}=pulsar://localhost:6650"
        )
    return settings
