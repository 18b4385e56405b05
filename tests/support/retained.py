"""What a consumer keeps alive, measured without its own counters."""

import gc
import sys
from collections import deque
from functools import partial
from types import CellType, FunctionType, MethodType

from google.protobuf.message import Message as Protobuf

KIB, MIB = 2**10, 2**20
_CONTAINERS = list, tuple, dict, set, frozenset, deque, partial, MethodType, CellType


def retained_bytes(root):
    """The size of all that can be reached from `root` through dagwatch's own objects.

    That includes its client's timers, but not the bytes on their way through a connection.
    """
    seen, pending, total = set(), [root], 0
    kept = []  # an id is unique only while its object lives
    while pending:
        item = pending.pop()
        module = type(item).__module__
        if id(item) in seen or module == "dagwatch._net.connection":
            continue
        seen.add(id(item))
        kept.append(item)
        total += sys.getsizeof(item)
        if isinstance(item, Protobuf):
            total += len(item.SerializePartialToString())
        elif isinstance(item, FunctionType):
            pending += item.__closure__ or ()
        elif isinstance(item, _CONTAINERS) or module.startswith("dagwatch"):
            pending += [each for each in gc.get_referents(item) if not isinstance(each, type)]
    return total


def numbered(number, size):
    return (b"%08d" % number).ljust(size, b".")


def number_of(message):
    return int(message.value[:8])
