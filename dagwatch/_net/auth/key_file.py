"""An OAuth 2 client's id and secret, and Pulsar's JSON key file that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..._model.arguments import require_str
from ..._model.text import decode_text
from .tokens import Token

_MAX_BYTES = 1024 * 1024

# How a secret reaches an issuer. The body comes first, since Pulsar's own clients put it there.
LOGIN_METHODS = ("client_secret_post", "client_secret_basic")


def require_text(name: str, value: object) -> str:
    """Return a printable string without the white space around it, or raise ValueError.

    The error does not quote the value, which may be a secret.
    """
    if not (text := require_str(name, value).strip()):
        raise ValueError(f"{name} is empty")
    if not text.isprintable():
        raise ValueError(f"{name} holds a line break or another character that cannot be printed")
    return text


@dataclass(frozen=True, slots=True)
class Credentials:
    """What a client logs in to an issuer with. The secret is a `Token`, which is never shown."""

    client_id: str
    secret: Token

    @classmethod
    def parse(cls, client_id: object, client_secret: object) -> Self:
        secret = Token(require_text("client_secret", client_secret))
        return cls(require_text("client_id", client_id), secret)


@dataclass(frozen=True, slots=True)
class KeyFile:
    """The contents of a key file: credentials, and perhaps defaults for the token request."""

    name: str  # what error messages call the file
    credentials: Credentials
    issuer_url: str | None
    audience: str | None
    scope: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a key file. Raises OSError if it cannot be read, and otherwise as `parse` does."""
        with path.open("rb") as file:
            return cls.parse(file.read(_MAX_BYTES + 1), f"the key file {path}")

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        """Parse a key file. Raises a ValueError that calls it `name` and quotes none of it."""
        fields = _parse_object(data, name)

        def optional(field: str) -> str | None:
            if (value := fields.get(field)) in (None, ""):
                return None
            if not isinstance(value, str):
                raise ValueError(f'"{field}" in {name} must be a string, in double quotes')
            return require_text(f'"{field}" in {name}', value)

        def required(field: str) -> str:
            if (value := optional(field)) is None:
                raise ValueError(f'{name} has no "{field}"; it needs client_id and client_secret')
            return value

        credentials = Credentials(required("client_id"), Token(required("client_secret")))
        return cls(name, credentials, *map(optional, ("issuer_url", "audience", "scope")))


def _parse_object(data: bytes, name: str) -> dict[str, object]:
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} is over {_MAX_BYTES:,} bytes; is it the right file?")
    if not data.strip():
        raise ValueError(f"{name} is empty")
    fault = 'must hold one JSON object, such as {"client_id": "...", "client_secret": "..."}'
    try:
        if isinstance(fields := json.loads(decode_text(data)), dict):
            return fields
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON: {error}; it may have no comment, code fence or trailing comma"
    except UnicodeDecodeError:
        fault = "is not Unicode text; save it as UTF-8"
    except (ValueError, RecursionError):
        pass
    # The decoder's error holds the whole file. Raised out here, ours does not have it as context.
    raise ValueError(f"{name} {fault}")
