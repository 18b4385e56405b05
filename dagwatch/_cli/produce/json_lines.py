"""What `produce` looks for in a line of JSON: its key, and signs of a file of another kind."""

import json

import click

from ..output import warn

_ONE_A_LINE = "write one a line, as `jq -c '.[]'` does for an array and `jq -c .` for the rest"
_ENVELOPES = {
    "the output of `consume --json`": {"id", "key", "value", "properties", "publish_time"},
    "a part of an export": {"id", "publish_time_ms"},
}


def key_of(line: bytes, field: str) -> str | None:
    """Return a field of a JSON object as a message's key. A number counts as it is written.

    Raises a ValueError that says what is wrong with the line.
    """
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
        remedy = _ONE_A_LINE if isinstance(record, list) else "write one object a line"
        raise ValueError(f"it is not a JSON object; {remedy}")
    rest = field
    while rest not in record:  # so a field whose own name has dots wins
        outer, dot, rest = rest.partition(".")
        if not (dot and isinstance(record := record.get(outer), dict)):
            raise ValueError(f"it has no field {field!r}")
    key = record[rest]
    if key is not None and not isinstance(key, str):
        raise ValueError(f"its field {field!r} must be text, a number or null")
    return key


def check_first_line(line: bytes, *, reads_json: bool) -> None:
    """Refuse input whose lines are not values, or warn of it if someone could want them stored."""
    text = line.decode(errors="replace").strip()
    if _goes_on(text):
        # Some of its lines may be JSON by themselves, such as an array's last element.
        finding = "the input is JSON that spans several lines"
        if reads_json:
            raise click.ClickException(f"{finding}, so nothing is sent; {_ONE_A_LINE}")
        warn(f"{finding}, and each line is sent as a message; for whole values, {_ONE_A_LINE}")
    try:
        record = json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return
    if not isinstance(record, dict):
        return
    if record.get("kind") == "dagwatch-export":
        raise click.ClickException(
            "the input is an export, whose lines are not values, so nothing is sent; load it with "
            "`dagwatch import`"
        )
    for source, fields in _ENVELOPES.items():
        if record.keys() >= fields:
            warn(
                f"the input looks like {source}, and each whole line is taken as a value; to copy "
                "messages, use `dagwatch export` and `dagwatch import`"
            )


def refuse_an_array(number: int, line: bytes) -> None:
    """Stop at a bad line that begins an array, whose last element would pass for a good line."""
    text = line.decode(errors="replace").strip()
    if text.startswith("[") and _goes_on(text):
        raise click.ClickException(
            f"line {number} begins an array that spans several lines, so nothing more is sent; "
            f"{_ONE_A_LINE}"
        )


def _goes_on(text: str) -> bool:
    """Whether it is sound JSON as far as it goes, and ends where a writer would break a line."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        if rest := text[error.pos :].strip():
            return rest == "," and text.startswith("{")  # an array's element, with no brackets
        return text.startswith("[") or text.endswith(("[", "{", ",", ":"))
    except RecursionError:
        pass
    return False
