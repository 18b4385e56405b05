"""An OAuth 2 client's id and secret, and Pulsar's JSON key file that holds them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..._model.arguments import require_str
from .tokens import Token

_MAX_BYTES = 1024 * 1024

# How a secret reaches an issuer. The body comes first, since Pulsar's own clients put it there.
LOGIN_METHODS = ("client_secret_post", "client_secret_basic")


def require_text(name: str, value: object) -> str:
    """Less surrounding white space. An error does not quote the value, which may be a secret."""
    if not (text := require_str(name, value).strip()):
        raise ValueError(f"{name} is empty")
    if not text.isprintable():
        raise ValueError(f"{name} holds a line break or another character that cannot be printed")
    return text


@dataclass(frozen=True, slots=True)
class Credentials:
    client_id: str
    secret: Token

    @classmethod
    def parse(cls, client_id: object, client_secret: object) -> Self:
        secret = Token(require_text("client_secret", client_secret))
        return cls(require_text("client_id", client_id), secret)


@dataclass(frozen=True, slots=True)
class KeyFile:
    name: str  # as messages call it
    credentials: Credentials
    issuer_url: str | None
    audience: str | None
    scope: str | None

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls.parse(file.read(_MAX_BYTES + 1), f"the key file {path}")

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        """Raises a ValueError that quotes none of the data."""
        fields = _decode(data, name)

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


def _decode(data: bytes, name: str) -> dict[str, object]:
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{name} is over {_MAX_BYTES:,} bytes; is it the right file?")
    if not data.strip():
        raise ValueError(f"{name} is empty")
    fault = 'must hold one JSON object, such as {"client_id": "...", "client_secret": "..."}'
    try:
        if isinstance(fields := json.loads(data), dict):
            return fields
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON: {error}; it may have no comment, code fence or trailing comma"
    except UnicodeDecodeError:
        fault = "is not Unicode text; save it as UTF-8"
    except (ValueError, RecursionError):
        pass
    # Raised out here, because the decoder's error holds the whole file and would be its context.
    raise ValueError(f"{name} {fault}")
