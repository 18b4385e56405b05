"""The commands that cure a finding, with the user's own connection options and no secret."""

import shlex
from collections.abc import Sequence

from ..._model.names import TopicName
from ..client_conf import TOKEN_PLUGIN
from ..connect import ADMIN, Cluster


class Cures:
    """Writes commands for a POSIX shell. All of them talk to the admin service."""

    def __init__(self, cluster: Cluster) -> None:
        # Without a URL, a cure would go with its token to the default, which is another cluster's.
        blank = {} if cluster.is_given(ADMIN) else {ADMIN.flag: "URL"}
        self._options = blank | cluster.flags_for(ADMIN)

    def dagwatch(self, command: str, *arguments: str) -> str:
        """`command` is the fixed words, with any flags. `arguments` may be any text."""
        options = [word for option in self._options.items() for word in option]
        return _join(["dagwatch"], [*command.split(), *options], arguments)

    def pulsar_admin(self, command: str, *arguments: str) -> str:
        given, program = self._options, ["pulsar-admin"]
        if "--admin-url" in given:
            program += ["--admin-url", given["--admin-url"]]
        if "--token-file" in given:
            location = f"file:{given['--token-file']}"
            program += ["--auth-plugin", TOKEN_PLUGIN, "--auth-params", location]
        if "--ca-file" in given:
            program += ["--tls-trust-cert-path", given["--ca-file"]]
        conf = (
            f"PULSAR_CLIENT_CONF={shlex.quote(given['--config'])} " if "--config" in given else ""
        )
        return conf + _join(program, command.split(), arguments)

    def set_policy(self, command: str, where: str | TopicName) -> str:
        """A `set-` command of pulsar-admin, for a namespace or a classic topic."""
        if isinstance(where, TopicName):
            return self.pulsar_admin(f"topicPolicies {command}", where.classic)
        return self.pulsar_admin(f"namespaces {command}", where)


def _join(program: list[str], words: list[str], arguments: Sequence[str]) -> str:
    """Put the arguments after the two words of the command, unless one would pass for a flag."""
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join([*program, *words, "--", *arguments])
    return shlex.join([*program, *words[:2], *arguments, *words[2:]])
