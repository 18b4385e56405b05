"""Changes that keep an input well-formed enough to get deep into its parser.

Protobuf, msgpack and JSON are parsed in native code, where a fuzzer sees no branches to follow.
"""

import json

import msgpack

NUMBERS = [0, 1, 2, 3, 4, 7, 0xFFFF, 0x10000, 2**26, 2**26 + 1, 2**31 - 1, 2**31, 2**32 - 1]
NUMBERS += [2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
STRINGS = [b"", b"\xff", b"\xed\xa0\x80", b"\x00", b"persistent://public/default/orders", b"\x08"]
VALUES = [*NUMBERS, -1, -2, -(2**63), None, True, 1.0, float("nan"), "", "\ud800", [], {}, [[]]]


def of_bytes(data, rng):
    at = rng.randint(0, len(data))
    replacement = rng.choice([b"", rng.randbytes(1), b"\xff" * 4, bytes(4), data[at : at + 8] * 2])
    return data[:at] + replacement + data[at + rng.randint(0, 4) :]


def of_protobuf(data, rng):
    """Drops, repeats, renumbers or changes one field, at any depth."""
    fields = _fields(data)
    if not fields:
        return rng.choice(STRINGS)
    at = rng.randrange(len(fields))
    number, value = fields[at]
    if rng.random() < 0.3:
        other = rng.randint(1, 82), rng.choice([value, *STRINGS, *NUMBERS])
        fields[at : at + 1] = rng.choice([[], [fields[at]] * 2, [other], [fields[at], other]])
    elif isinstance(value, bytes):
        fields[at] = number, of_protobuf(value, rng)
    else:
        fields[at] = number, rng.choice(NUMBERS)
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
    )


def of_msgpack(data, rng):
    try:
        tree = _of_tree(msgpack.unpackb(data), rng, [*VALUES, *STRINGS, msgpack.ExtType(1, b"")])
        return msgpack.packb(tree, unicode_errors="surrogatepass")
    except (ValueError, RecursionError):
        return of_bytes(data, rng)


def of_json(data, rng):
    try:
        return json.dumps(_of_tree(json.loads(data), rng, [*VALUES, 2**64])).encode()
    except (ValueError, RecursionError):
        return of_bytes(data, rng)


def of_prefixed(data, rng, at):
    """Changes the protobuf message whose length is the four bytes from `at`."""
    end = at + 4 + int.from_bytes(data[at : at + 4])
    changed = of_protobuf(data[at + 4 : end], rng)
    return data[:at] + len(changed).to_bytes(4) + changed + data[end:]


def _of_tree(tree, rng, values):
    if not tree or not isinstance(tree, list | dict) or rng.random() < 0.1:
        return rng.choice([[tree], [tree, tree], rng.choice(values), rng.choice(values)])
    key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.1:
        del tree[key]
    else:
        tree[key] = _of_tree(tree[key], rng, values)
    return tree


def _fields(data):
    """Numbers with their integers or bytes; nothing if `data` is not a message of those."""
    rest, fields = iter(data), []
    try:
        while (tag := _read_varint(rest)) is not None:
            value = _read_varint(rest)
            if value is None or tag & 7 not in (0, 2):
                return []
            fields.append(
                (tag >> 3, bytes([next(rest) for _ in range(value)]) if tag & 7 else value)
            )
    except StopIteration:
        return []
    return fields


def _read_varint(rest):
    number = 0
    for place, byte in enumerate(rest):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number
    return None


def _varint(number):
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
