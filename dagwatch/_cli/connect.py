"""The connection options, which say what cluster a command talks to, and as whom.

A flag outranks its environment variable, and that outranks `client.conf`. A setting is checked only
when a command needs it, and an error names the place that the setting came from.
"""

import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from .._admin.client import Admin, open_admin
from .._client import Client, open_client
from .._model.addresses import Address, parse_admin_url, parse_service_url
from .._model.events import Event
from .._model.names import parse_label
from .._net.auth.security import Security
from .._net.auth.tokens import TokenOption
from .client_conf import ADMIN_URL_KEY, BROKER_URL_KEY, LISTENER_KEY, ClientConf
from .credentials import make_ssl_context, token_from_file
from .shutdown import run

T = TypeVar("T")
Command = Callable[..., None]


@dataclass(frozen=True, slots=True)
class Service:
    """One of a cluster's two endpoints: the brokers, or the admin service.

    `flag` is the option that gives its URL, and `key` is the setting in `client.conf`.
    """

    flag: str
    key: str
    default: str
    meaning: str
    parse: Callable[[str], tuple[Address, ...]]


BROKERS = Service(
    "--url", BROKER_URL_KEY, "pulsar://localhost:6650", "The brokers.", parse_service_url
)
ADMIN = Service(
    "--admin-url", ADMIN_URL_KEY, "http://localhost:8080", "The admin service.", parse_admin_url
)

_FILE_OPTIONS = {
    "--token-file": "Log in with the token in FILE, which is read again at each renewal.",
    "--ca-file": "Trust the authorities in this PEM file, and not the system's.",
    "--config": "Take what is not given from Pulsar's client.conf.",
}
_BROKER_OPTIONS = {
    "--listener": "Ask for this advertised listener in lookups, such as external.",
    "--reader-prefix": "Begin the name of every temporary subscription with NAME.",
}
_TIMEOUTS = ("connect_timeout", "request_timeout", "close_timeout")


def connects_to(
    *required: Service, optional: tuple[Service, ...] = ()
) -> Callable[[Command], Command]:
    """Add the connection options to a command, which gets them as one argument, `cluster`.

    The help shows a default URL for the `required` services, and none for the `optional` ones.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_cluster(
            token_file: Path | None,
            ca_file: Path | None,
            config: Path | None,
            url: str | None = None,
            admin_url: str | None = None,
            listener: str | None = None,
            reader_prefix: str | None = None,
            **others: Any,
        ) -> None:
            urls = {BROKERS: url, ADMIN: admin_url}
            conf = ClientConf(config)
            cluster = Cluster(urls, token_file, ca_file, conf, listener, reader_prefix)
            command(cluster=cluster, **others)

        # Click does not check the path, since it would quote a token given in place of its file.
        file = click.Path(path_type=Path, readable=False)
        options = [
            *(_option(s.flag, "URL", f"{s.meaning} Default: {s.default}") for s in required),
            *(_option(s.flag, "URL", s.meaning) for s in optional),
            *(_option(flag, "FILE", meaning, file) for flag, meaning in _FILE_OPTIONS.items()),
        ]
        if BROKERS in (*required, *optional):
            options += [_option(flag, "NAME", meaning) for flag, meaning in _BROKER_OPTIONS.items()]
        decorated: Command = with_cluster
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _option(
    flag: str, metavar: str, meaning: str, kind: click.Path | None = None
) -> Callable[[Command], Command]:
    return click.option(
        flag, metavar=metavar, type=kind, envvar=_variable(flag), show_envvar=True, help=meaning
    )


def _variable(flag: str) -> str:
    return "DAGWATCH_" + flag.removeprefix("--").replace("-", "_").upper()


def _as_given(flag: str) -> str:
    """Return the flag or its variable, whichever the value came from, for use in a message."""
    context = click.get_current_context()
    source = context.get_parameter_source(flag.removeprefix("--").replace("-", "_"))
    return _variable(flag) if source is click.core.ParameterSource.ENVIRONMENT else flag


def _checked_name(source: str, name: str | None) -> str | None:
    try:
        return None if name is None else parse_label(source, name)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _lasting_path(path: Path) -> str:
    """Return a path that another command can read too, or for a pipe a word to fill in."""
    whole = os.path.abspath(path)
    is_ours_alone = whole.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/"))
    return whole if path.is_file() and not is_ours_alone else "FILE"


class Cluster:
    """The connection options of one command, from which it opens a client or an admin."""

    def __init__(
        self,
        urls: dict[Service, str | None],
        token_file: Path | None,
        ca_file: Path | None,
        conf: ClientConf,
        listener: str | None = None,
        reader_prefix: str | None = None,
    ) -> None:
        self._urls, self._token_file, self._ca_file, self._conf = urls, token_file, ca_file, conf
        self._listener, self._reader_prefix = listener, reader_prefix

    def is_given(self, service: Service) -> bool:
        """Whether a flag, a variable or `client.conf` gives the service's URL."""
        return self._urls[service] is not None or self._conf.url(service.key) is not None

    def url(self, service: Service) -> str:
        """Return the service's checked URL, or its default if nothing names a cluster."""
        if (url := self._urls[service]) is not None:
            source = _as_given(service.flag)
        elif (url := self._conf.url(service.key)) is not None:
            source = f"{self._conf.path}: {service.key}"
            if service is BROKERS:
                self._conf.require_no_proxy()
        elif self._conf.url(BROKERS.key) or self._conf.url(ADMIN.key):
            # The default would be another cluster than the file's, and would be sent its token.
            raise click.UsageError(
                f"{self._conf.path} has no {service.key}; add it, or give {service.flag}"
            )
        else:
            return service.default
        try:
            service.parse(url)
        except ValueError as error:  # its first word is the library's name for the option
            raise click.UsageError(f"{source} {str(error).partition(' ')[2]}") from None
        return url

    def open_client(
        self,
        *,
        registers: bool = False,
        on_event: Callable[[Event], None] | None = None,
        timeout: float | None = None,
    ) -> AbstractAsyncContextManager[Client]:
        """Open a client. With `registers`, it gets the admin URL too, if one is given.

        `timeout` replaces the limits for connecting, for a request and for closing.
        """
        limits: dict[str, Any] = dict.fromkeys(_TIMEOUTS, timeout) if timeout else {}
        services = [BROKERS, ADMIN] if registers and self.is_given(ADMIN) else [BROKERS]
        return open_client(
            self.url(BROKERS),
            admin_url=self.url(ADMIN) if ADMIN in services else None,
            ssl_context=self._ssl_context_for(*services),
            token=self._token,
            listener=self._chosen_listener(),
            reader_prefix=_checked_name(_as_given("--reader-prefix"), self._reader_prefix),
            on_event=on_event,
            **limits,
        )

    def open_admin(self) -> AbstractAsyncContextManager[Admin]:
        url = self.url(ADMIN)
        return open_admin(url, ssl_context=self._ssl_context_for(ADMIN), token=self._token)

    def ask_admin(self, call: Callable[[Admin], Awaitable[T]], *, changes: bool = False) -> T:
        """Run `call` with an admin, and return its result.

        With `changes`, a signal makes the command say that the broker may have acted already.
        """

        async def work() -> T:
            async with self.open_admin() as admin:
                return await call(admin)

        return run(work, if_stopped="stopped; the change may have been made" if changes else None)

    def security_of(self, *services: Service) -> dict[Service, Security]:
        """Return the TLS context and the tokens for each service, to dial it without a client."""
        context = self._ssl_context_for(*services)
        firsts = {service: service.parse(self.url(service))[0] for service in services}
        return {
            service: Security(first, self._token, context if first.is_tls else None)
            for service, first in firsts.items()
        }

    def flags_for(self, service: Service) -> dict[str, str]:
        """Return the flags with which a command that we print reaches the same service.

        They hold no secret, and work in a shell that has other variables or another directory.
        """
        url = self._urls[service]
        is_tls = self.is_given(service) and service.parse(self.url(service))[0].is_tls
        files = {
            "--token-file": self._token_file,
            "--ca-file": self._ca_file if is_tls else None,
            "--config": self._conf.path,
        }
        return ({service.flag: url.strip()} if url else {}) | {
            flag: _lasting_path(path) for flag, path in files.items() if path is not None
        }

    def _chosen_listener(self) -> str | None:
        if self._listener is not None:
            return _checked_name(_as_given("--listener"), self._listener)
        return _checked_name(f"{self._conf.path}: {LISTENER_KEY}", self._conf.listener())

    @cached_property
    def _token(self) -> TokenOption | None:
        if self._token_file is None:
            return self._conf.token(self._ca_file)
        # Errors do not quote the path, since a common slip is to give the token itself.
        return token_from_file(self._token_file, f"the file named by {_as_given('--token-file')}")

    def _ssl_context_for(self, *services: Service) -> ssl.SSLContext | None:
        addresses = [service.parse(self.url(service))[0] for service in services]
        if any(address.is_tls for address in addresses):
            return self._ssl_context
        if self._ca_file is not None:
            unused = _as_given("--ca-file")
        elif self._conf.logs_in_by_certificate and self._token_file is None:
            unused = f"the client certificate in {self._conf.path}"
        else:
            return None  # as in Pulsar's own tools, the file's TLS settings are then ignored
        raise click.UsageError(
            f"{addresses[0]} is not encrypted, so {unused} would have no effect; "
            f"use {addresses[0].tls_scheme}:// with the broker's TLS port"
        )

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext | None:
        ca_file, identity = self._ca_file or self._conf.ca_file(), self._conf.client_certificate()
        return make_ssl_context(ca_file, identity) if ca_file or identity else None
