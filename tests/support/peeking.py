"""Peeks without the command, which cannot run on a mock clock."""

from dagwatch import MessageId
from dagwatch._cursors.entries import options_for
from dagwatch._cursors.peek import Peek
from dagwatch._model.names import TopicName


def id_of(entry_id, index=0):
    return MessageId.parse("0:{}:{}:{}".format(*entry_id, index))


async def peek(client, topic="orders", subscription="work", *, count=100, wait=0):
    options = options_for(subscription, "peek")
    call = Peek(client._pool, TopicName.parse(topic), options, count=count, wait=wait)
    async with client._adopt(call):
        return call.segments


def shown(segments):
    """The values, with None for each that cannot be read."""
    return [each.message and each.message.value for one in segments for each in one.messages]
