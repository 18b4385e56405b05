"""The ways in which the simulator says no."""

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ResourceType, ServerError


class ChangeError(ValueError):
    """A change to a topic cannot be made."""


class NoSuchTopicError(ChangeError):
    pass


class ConflictError(ChangeError):
    pass


class UnprocessableError(ChangeError):
    pass


class RefusalError(Exception):
    """A command is answered with an error code."""

    def __init__(self, code: ServerError, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class MigratedError(Exception):
    """A command is answered with the URL of the cluster that its topic has moved to."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.url = url


class ViolationError(Exception):
    """A client broke the protocol in a way that makes a real broker close the connection."""


def topic_migrated(url: str, kind: ResourceType, resource_id: int) -> schema.TopicMigrated:
    command = schema.TopicMigrated(resource_id=resource_id, resource_type=kind)
    if url.startswith("pulsar+ssl://"):
        command.brokerServiceUrlTls = url
    else:
        command.brokerServiceUrl = url
    return command
