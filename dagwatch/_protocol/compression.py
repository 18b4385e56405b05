"""Pulsar's four compression formats, as its Java client writes them.

An entry's whole payload is compressed at once, and its metadata has the uncompressed size. LZ4 and
Snappy are therefore raw blocks with no framing. That size comes from another client, so it limits
what is allocated, and the result is checked against it.
"""

import zlib

from .codes import Compression


class DecompressionError(Exception):
    """The compressed data is at fault. Any other exception is a bug, and not a corrupt entry."""


def compress(compression: Compression, data: bytes, *, zstd_level: int = 3) -> bytes:
    if compression == Compression.NONE:
        return data
    if compression == Compression.ZLIB:
        return zlib.compress(data)
    import cramjam  # imported on first use, to keep importing dagwatch quick

    if compression == Compression.LZ4:
        return bytes(cramjam.lz4.compress_block(data, store_size=False))
    if compression == Compression.ZSTD:
        return bytes(cramjam.zstd.compress(data, level=zstd_level))
    return bytes(cramjam.snappy.compress_raw(data))


def decompress(compression: int, data: bytes | memoryview, size: int) -> bytes | memoryview:
    """Expand `data` into one buffer of exactly `size` bytes, never allocating more."""
    expanded: bytes | memoryview
    if compression == Compression.ZLIB:
        expanded = _inflate(data, size)
    else:
        expanded = _expand_with_cramjam(compression, data, size)
    if len(expanded) != size:
        raise DecompressionError(f"it does not expand to the {size:,} bytes that it claims")
    return expanded


def _inflate(data: bytes | memoryview, size: int) -> bytes:
    # Java ends the stream with a flush and no trailer, which zlib.decompress would reject.
    try:
        return zlib.decompressobj().decompress(data, size + 1)
    except zlib.error as error:
        raise DecompressionError(str(error)) from None


def _expand_with_cramjam(compression: int, data: bytes | memoryview, size: int) -> memoryview:
    import cramjam

    buffer = bytearray(size)
    try:
        match compression:
            case Compression.LZ4:
                written = cramjam.lz4.decompress_block_into(data, buffer, output_len=size)
            case Compression.ZSTD:
                written = cramjam.zstd.decompress_into(data, buffer)
            case Compression.SNAPPY:
                written = cramjam.snappy.decompress_raw_into(data, buffer)
            case _:
                raise DecompressionError(f"compression {compression} is unknown")
    except cramjam.DecompressionError as error:
        raise DecompressionError(str(error)) from None
    return memoryview(buffer)[:written]
