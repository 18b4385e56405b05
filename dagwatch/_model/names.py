"""Checks and parses the names of topics, namespaces and subscriptions.

A broker closes the whole connection on a name that it cannot parse, so no such name may reach it.
"""

import re
from dataclasses import dataclass
from typing import Self

from .arguments import require_str

_MAX_LENGTH = 255
_PART = re.compile(r"[A-Za-z0-9_.=:-]+")
PARTITION_SUFFIX = re.compile(r"-partition-\d+$")


@dataclass(frozen=True, slots=True)
class TopicName:
    """A topic's name, such as the `local` name `orders` in the `namespace` `public/default`.

    It does not say whether the topic is scalable or classic. `str()` gives the scalable form,
    `topic://public/default/orders`, and `classic` gives the `persistent://` form.
    """

    namespace: str
    local: str

    @classmethod
    def parse(cls, name: object, *, create: bool = False) -> Self:
        """Parse a short or full name. With `create`, it must also be fit for a new topic."""
        text = require_str("topic", name)
        scheme, qualified, path = text.rpartition("://")
        if qualified and scheme not in ("topic", "persistent"):
            raise ValueError(f"topic {text!r} may start only with topic:// or persistent://")
        parts = path.split("/")
        if len(parts) == 1 and not qualified:
            parts = ["public", "default", *parts]
        if len(parts) != 3:
            raise ValueError(f"topic {text!r} must be a name, or tenant/namespace/name")
        _check_parts("topic", text, parts)
        tenant, namespace, local = parts
        if PARTITION_SUFFIX.search(local):
            raise ValueError(f"topic {text!r} names one partition; leave out '-partition-N'")
        # The broker would add a second, escaped topic that its admin service cannot delete.
        if create and ("=" in local or ":" in local):
            raise ValueError(f"topic {text!r} cannot be created with '=' or ':' in its name")
        return cls(f"{tenant}/{namespace}", local)

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.local}"

    @property
    def classic(self) -> str:
        return f"persistent://{self.path}"

    def __str__(self) -> str:
        return f"topic://{self.path}"


def parse_namespace(name: object) -> str:
    """Check a name of the form `tenant/namespace`."""
    text = require_str("namespace", name)
    parts = text.split("/")
    if len(parts) != 2:
        raise ValueError(f"namespace {text!r} must be tenant/namespace, such as public/default")
    _check_parts("namespace", text, parts)
    return text


def parse_subscription(name: object) -> str:
    text = parse_label("subscription", name)
    # The admin service would also register a second one, under a misread form of the name.
    if ";" in text or "%" in text:
        raise ValueError(f"subscription {text!r} must not hold ';' or '%'")
    return text


def parse_label(what: str, name: object) -> str:
    """Check the name of a subscription, a producer or a consumer."""
    text = require_str(what, name)
    if text.strip() in ("", ".", "..") or "/" in text or not text.isprintable():
        raise ValueError(f"{what} {text!r} must be a printable name, without '/'")
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"{what} is longer than {_MAX_LENGTH} characters")
    return text


def _check_parts(what: str, text: str, parts: list[str]) -> None:
    for part in parts:
        if len(part) > _MAX_LENGTH:
            raise ValueError(f"{what} has a part longer than {_MAX_LENGTH} characters")
        if part in ("", ".", ".."):
            raise ValueError(f"{what} {text!r} has a part that is empty, '.' or '..'")
        if not _PART.fullmatch(part):
            raise ValueError(f"{what} {text!r} may hold only ASCII letters, digits and _ . - = :")
