"""Opens the producer of the commands that send stored messages again."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager

from .._client import Client, _given_or_unique
from .._model.names import TopicName
from .._produce.copies import Copier
from .._produce.options import ClassicHashing, CompressionName


def open_copier(
    client: Client,
    topic: str,
    *,
    create: bool = False,
    compression: CompressionName | None = None,
    classic_hashing: ClassicHashing = "murmur3",
    encrypt: Mapping[str, str | bytes] | None = None,
) -> AbstractAsyncContextManager[Copier]:
    """Open a `Copier`. The arguments are those of `Client.open_producer`."""
    copier = Copier(
        client._pool,
        TopicName.parse(topic, create=create),
        name=_given_or_unique(None),
        create=create,
        compression=compression,
        classic_hashing=classic_hashing,
        encrypt=encrypt,
    )
    return client._adopt(copier)
