"""The ways in which the simulator refuses a change, a command or a client.

A `ChangeError` reaches a test as a ValueError, and a client of the admin service as an HTTP status.
The other errors never leave the simulator: a command's handler turns them into a reply, or closes
the connection.
"""

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ResourceType, ServerError


class ChangeError(ValueError):
    """A change to a topic cannot be made. The admin service mostly answers 412."""


class NoSuchTopicError(ChangeError):
    """The topic or subscription does not exist. The admin service answers 404."""


class ConflictError(ChangeError):
    """The change conflicts with what exists already. The admin service answers 409."""


class UnprocessableError(ChangeError):
    """The change asks for fewer partitions than there are. The admin service answers 422."""


class RefusalError(Exception):
    """The broker refuses a command, and answers it with this error code and reason."""

    def __init__(self, code: ServerError, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class MigratedError(Exception):
    """The topic has moved to the cluster at `url`, and the broker answers with TOPIC_MIGRATED."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.url = url


class ViolationError(Exception):
    """A client broke the protocol in a way that makes a real broker close the connection."""


def topic_migrated(url: str, kind: ResourceType, resource_id: int) -> schema.TopicMigrated:
    """The command that sends a producer or a consumer on to the cluster at `url`."""
    command = schema.TopicMigrated(resource_id=resource_id, resource_type=kind)
    if url.startswith("pulsar+ssl://"):
        command.brokerServiceUrlTls = url
    else:
        command.brokerServiceUrl = url
    return command
