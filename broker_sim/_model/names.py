"""Topic names as a broker reads them.

A *name* has a scheme, as in `topic://public/default/orders`, and a *path* is the part after the
scheme. This is deliberately not the client's parser, so that a mistake in one shows against the
other.
"""

import re

_PATH = re.compile(r"[-=:.\w]+/[-=:.\w]+/.+")
_NAMESPACE = re.compile(r"[-=:.\w]+/[-=:.\w]+")
_PARTITION_SUFFIX = re.compile(r"-partition-(\d+)$")


def split_name(name: str) -> tuple[str, str]:
    """Split a name into its scheme and its path. A name without a scheme means a classic topic."""
    scheme, qualified, path = name.rpartition("://")
    if not qualified:
        scheme, path = "persistent", path if "/" in path else f"public/default/{path}"
    if scheme not in ("topic", "segment", "persistent", "non-persistent") or not _PATH.fullmatch(
        path
    ):
        raise ValueError(f"{name!r} is not a topic name")
    return scheme, path


def is_namespace(name: str) -> bool:
    return bool(_NAMESPACE.fullmatch(name))


def without_partition(path: str) -> str:
    return _PARTITION_SUFFIX.sub("", path)


def partition_index(name: str) -> int | None:
    return int(found[1]) if (found := _PARTITION_SUFFIX.search(name)) else None


def namespace_of(name: str) -> str:
    """The `tenant/namespace` of a path or a name."""
    return "/".join(name.split("://", 1)[-1].split("/")[:2])


def topic_of(name: str) -> str:
    """The topic that a segment or a partition belongs to. Both names have their scheme."""
    scheme, _, path = name.partition("://")
    return f"topic://{path.rpartition('/')[0]}" if scheme == "segment" else without_partition(name)


def partition_names(path: str, partitions: int) -> list[str]:
    """The names of a classic topic's logs. With 0 partitions it has one, without a suffix."""
    return [f"persistent://{path}-partition-{n}" for n in range(partitions)] or [
        f"persistent://{path}"
    ]
