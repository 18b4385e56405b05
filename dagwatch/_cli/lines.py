"""Lines of text as people save them: any usual encoding, line ending and padding."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_LINE_BYTES = 64 * 1024 * 1024

_LINE_END = re.compile(rb"\r\n|\n|\r")
_SNIFFED_BYTES = 4
_SHORT_LINE = re.compile(rb"[ -~]+\r?\n")

# What cannot be decoded becomes a lone surrogate, which no valid text holds.
_DAMAGE = "\ud800"
codecs.register_error("dagwatch.mark", lambda error: (_DAMAGE, getattr(error, "end", -1)))


class Line(NamedTuple):
    number: int
    text: bytes
    fault: str | None = None


class LineSplitter:
    """UTF-16 and UTF-32 become UTF-8. Any other bytes pass as they are."""

    def __init__(self) -> None:
        self.count = 0
        self._head: bytes | None = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = bytearray()
        self._too_long = self._after_cr = False

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yield the lines that are complete and not blank. Empty `data` is the end of the input."""
        final, text = not data, self._to_utf8(data)
        if text:
            text, self._after_cr = text[self._after_cr and text[0] == 0x0A :], text[-1] == 0x0D
        *complete, rest = _LINE_END.split(text)
        for piece in complete:
            self._append(piece)
            yield from self._end_line()
        self._append(rest)
        if final and (self._unfinished or self._too_long):
            yield from self._end_line()

    def _to_utf8(self, data: bytes) -> bytes:
        final = not data
        if self._head is not None:
            self._head += data
            # A short first line from a pipe is not kept waiting, unless it could be wide text.
            if len(self._head) < _SNIFFED_BYTES and not (
                final or _SHORT_LINE.fullmatch(self._head)
            ):
                return b""
            data, self._head = self._head, None
            if (encoding := json.detect_encoding(data)).startswith(("utf-16", "utf-32")):
                self._decoder = codecs.getincrementaldecoder(encoding)("dagwatch.mark")
        if self._decoder is None:
            return data
        return self._decoder.decode(data, final).encode(errors="surrogatepass")

    def _append(self, piece: bytes) -> None:
        self._too_long |= len(self._unfinished) + len(piece) > MAX_LINE_BYTES
        if not self._too_long:
            self._unfinished += piece

    def _end_line(self) -> Iterator[Line]:
        self.count += 1
        # On any line, since joined files have a mark each.
        text = bytes(self._unfinished).removeprefix(codecs.BOM_UTF8)
        too_long, self._too_long = self._too_long, False
        self._unfinished.clear()
        if too_long:
            yield Line(self.count, b"", f"it is longer than {MAX_LINE_BYTES:,} bytes")
        elif self._decoder and _DAMAGE.encode(errors="surrogatepass") in text:
            yield Line(self.count, b"", "it is not valid in the file's encoding")
        elif text.strip():
            yield Line(self.count, text)


def key_of(line: bytes, field: str) -> str | None:
    """A field of a JSON object as a key; a number as it is written. Raises ValueError if bad."""
    try:
        record = json.loads(line.decode(), parse_int=str, parse_float=str)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save the file as UTF-8 or UTF-16") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg}: column {error.colno}); write one object a line"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object; write one object a line")
    if field not in record:
        raise ValueError(f"it has no field {field!r}")
    key = record[field]
    if key is not None and not isinstance(key, str):
        raise ValueError(f"its field {field!r} must be text, a number or null")
    return key
