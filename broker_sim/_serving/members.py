"""The commands by which a consumer joins and leaves a group at the topic's controller.

Only the controller's broker accepts a join. If the topic has no controller, the first broker that
is asked takes the role. `_model/controller.py` has the group itself.
"""

from typing import NamedTuple

from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError

from .._model.cluster import Topic
from .._model.errors import RefusalError
from .._model.names import split_name
from .peer import Peer


class _Membership(NamedTuple):
    """The topic, the subscription and the name under which a consumer id has joined."""

    path: str
    subscription: str
    name: str


class Members:
    """Handles the joins and leaves of one connection."""

    def __init__(self, peer: Peer) -> None:
        self._peer, self._cluster = peer, peer.cluster
        self._joined: dict[int, _Membership] = {}

    def join(self, command: schema.ScalableTopicSubscribe) -> None:
        reply = schema.ScalableTopicSubscribeResponse(request_id=command.request_id)
        try:
            reply.assignment.CopyFrom(self._join(command))
        except RefusalError as refusal:
            self._joined.pop(command.consumer_id, None)
            reply = schema.ScalableTopicSubscribeResponse(
                request_id=command.request_id, error=refusal.code, message=str(refusal)
            )
        self._peer.send(reply)

    def leave(self, command: schema.ScalableTopicUnsubscribe) -> None:
        """Take a member out. As on Pulsar, this succeeds even for an id that never joined here."""
        membership = self._joined.pop(command.consumer_id, None)
        if membership and (topic := self._controlled_here(membership.path)):
            self._cluster.leave(
                topic, membership.subscription, membership.name, command.consumer_id
            )
        self._peer.send(schema.Success(request_id=command.request_id))

    def close_all(self) -> None:
        """Start the grace period of every member that joined on this connection."""
        while self._joined:
            path, subscription, name = self._joined.popitem()[1]
            if (topic := self._controlled_here(path)) and subscription in topic.groups:
                topic.groups[subscription].disconnect(name)

    def _join(self, command: schema.ScalableTopicSubscribe) -> schema.Assignment:
        try:
            scheme, path = split_name(command.topic)
        except ValueError:
            reason = f"Invalid topic name: {command.topic}"
            raise RefusalError(ServerError.InvalidTopicName, reason) from None
        name, broker = f"{scheme}://{path}", self._peer.broker
        topic = self._cluster.topics.get(path)
        if topic is None:
            reason = f"Failed to initialize controller for {name}"
            raise RefusalError(ServerError.UnknownError, reason)
        if scheme != "topic" or self._cluster.elect_controller(topic, broker) != broker:
            reason = f"This broker is not the leader for topic: {name}"
            raise RefusalError(ServerError.UnknownError, reason)
        if not command.consumer_name:
            raise RefusalError(ServerError.UnknownError, "The path of the consumer is invalid")
        if not command.subscription:
            self._peer.deployment.report(
                "a member of a nameless subscription makes every split fail"
            )
        self._joined[command.consumer_id] = _Membership(
            path, command.subscription, command.consumer_name
        )
        return self._cluster.group(topic, command.subscription).join(command, self._peer)

    def _controlled_here(self, path: str) -> Topic | None:
        topic = self._cluster.topics.get(path)
        return topic if topic and topic.controller == self._peer.broker else None
