"""What a queue or stream consumer reads: one topic, a list of them, or a `Namespace`."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

from .arguments import require_bool, require_filters, require_str
from .names import TopicName, parse_namespace


@dataclass(frozen=True, slots=True)
class Namespace:
    """The scalable topics of a namespace as they come and go, for a queue or stream consumer.

    The consumer emits `TopicAdded` and `TopicRemoved`. A topic that appears after the open is read
    from its earliest message, and one that fails is tried again while the others go on. The
    consumer's own dead-letter topic is left out.

    Attributes:
        name: The namespace, as `tenant/namespace`.
        properties: If given, only the topics that have all these properties and values count.
        pattern: If given, only the topics count whose last part, such as `orders-eu`, matches this
            regular expression from end to end.

    Raises:
        ValueError, TypeError: The name, the properties or the pattern is not valid.

    Example:
        orders = Namespace("shop/live", pattern="orders-.*")
        client.open_stream_consumer(orders, "billing")
    """

    name: str
    _: KW_ONLY
    properties: Mapping[str, str] | None = field(default=None, hash=False)
    pattern: str | re.Pattern[str] | None = None

    def __post_init__(self) -> None:
        parse_namespace(self.name)
        if self.properties is not None:
            object.__setattr__(self, "properties", require_filters(self.properties))
        if isinstance(self.pattern, re.Pattern):
            require_str("pattern", self.pattern.pattern)
        elif self.pattern is not None:
            try:
                re.compile(require_str("pattern", self.pattern))
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"pattern {self.pattern!r} is not a regular expression: {error}"
                ) from None


Topics: TypeAlias = str | Collection[str] | Namespace
Sources: TypeAlias = list[TopicName] | Namespace


def parse_topic(topic: object, *, create: object) -> TopicName:
    """Check the topic of an opener that takes exactly one."""
    if isinstance(topic, Namespace) or _is_collection(topic):
        raise TypeError(
            f"topic must be a str, not {type(topic).__name__}; "
            "only queue and stream consumers read several topics"
        )
    return TopicName.parse(topic, create=require_bool("create", create))


def parse_sources(topic: object, *, create: object) -> Sources:
    """Check what a queue or stream consumer is to read."""
    creates = require_bool("create", create)
    if isinstance(topic, Namespace):
        if creates:
            raise ValueError("create=True needs the names of topics, and a Namespace gives none")
        return topic
    if isinstance(topic, str):
        return [TopicName.parse(topic, create=creates)]
    if not (isinstance(topic, Collection) and _is_collection(topic)):
        raise TypeError(
            f"topic must be a str, a list of them or a Namespace, not {type(topic).__name__}"
        )
    names = [TopicName.parse(each, create=creates) for each in topic]
    if not names:
        raise ValueError("the list of topics is empty; name at least one")
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"the list of topics names {commonest} {count} times; name each once")
    return names


def _is_collection(value: object) -> bool:
    # The values of a mapping would be ignored, which can hardly be what its caller means.
    is_something_else = isinstance(value, str | bytes | bytearray | memoryview | Mapping)
    return isinstance(value, Collection) and not is_something_else
