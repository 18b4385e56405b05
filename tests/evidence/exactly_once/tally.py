"""The judge: what the Java client reads from the output, against what was fed to the input."""

from typing import NamedTuple

KEYS = 200
END = b"end"  # the last message of each key, written when the workers are gone


class Tally(NamedTuple):
    lost: int
    repeated: int  # copies beyond the first
    out_of_order: int  # first copies that came after a later message of their key
    uncommitted: int  # read during the run, and no part of the output at its end


def key_of(number):
    return f"k{number % KEYS}"


def _id_of(line):
    """Without the positions in other segments, which only a stream consumer's ids have."""
    return line["id"].partition(", positions=")[0]


def tally(count, output, seen_meanwhile):
    """The input was the numbers below `count`. The others are lines of `peer consume`."""
    numbers, highest, repeated, out_of_order = set(), {}, 0, 0
    # An id that comes twice was delivered twice to the reader, and is stored only once.
    stored = {_id_of(line): line for line in output}
    for line in stored.values():
        if line["value"].encode() == END:
            continue
        number, key = int(line["value"]), line["key"]
        assert (0 <= number < count, key) == (True, key_of(number)), f"nobody sent {line}"
        if number in numbers:
            repeated += 1
        elif number < highest.get(key, 0):
            out_of_order += 1
        else:
            highest[key] = number
        numbers.add(number)
    uncommitted = set(map(_id_of, seen_meanwhile)) - stored.keys()
    return Tally(count - len(numbers), repeated, out_of_order, len(uncommitted))
