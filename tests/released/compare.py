"""Reads the records of the releases, and says what today's code no longer offers.

A record maps names to facts. Today's description is compatible with it if it only adds:

- Every recorded name is still there, and each of its facts has the same value.
- A list, such as the choices of a flag, may gain items. A range of numbers may widen.
- What was required may become optional. Nothing that was released may gain a required argument.
"""

import json
from math import inf
from pathlib import Path

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent.name for path in FOLDER.glob("*/interface.json"))


def read_record(release, name):
    return json.loads((FOLDER / release / f"{name}.json").read_text(encoding="utf-8"))


def find_breaks(released, today):
    """One sentence for each removal or incompatible change."""
    breaks = []
    for name, facts in released.items():
        if name in today:
            breaks += find_changes(name, facts, today[name])
        else:
            breaks.append(f"{name} is gone")
    for name, facts in today.items():
        was_required = "required" in released.get(name, {})
        if "required" in facts and not was_required and _owner_of(name) in released:
            breaks.append(f"{name} is newly required")
    return breaks


def find_changes(name, released, today):
    """One sentence for each recorded fact about one thing that no longer holds."""
    changes = []
    for fact, before in released.items():
        if fact == "required":
            continue
        if fact not in today:
            changes.append(f"{name}: {fact} was {before!r}, and is gone")
        elif isinstance(before, dict) and isinstance(today[fact], dict):
            changes += find_changes(f"{name}: {fact}", before, today[fact])
        elif not _still_holds(fact, before, today[fact]):
            changes.append(f"{name}: {fact} was {before!r}, and is {today[fact]!r}")
    return changes


def _owner_of(argument):
    """The function of "f(argument)", or the command of "$ command --argument"."""
    return argument.rpartition("(" if argument.endswith(")") else " ")[0]


def _still_holds(fact, before, now):
    if isinstance(before, list) and isinstance(now, list):
        return all(item in now for item in before)
    if fact == "lowest":
        return now is None or now <= (-inf if before is None else before)
    if fact == "highest":
        return now is None or now >= (inf if before is None else before)
    # To Python, False equals 0.
    return before == now and isinstance(before, bool) == isinstance(now, bool)
