"""The application's store of a group's positions, and the calls of it that the core asks for."""

import inspect
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Protocol, TypeAlias

import trio

# One call of the store's `load` or `save`, with its argument. Its result may be awaitable.
StoreCall: TypeAlias = Callable[[], object]
# Yields each call that is to be made, and is sent that call's result.
Steps: TypeAlias = Generator[StoreCall, object, None]


class CheckpointStore(Protocol):
    """Where the members of a checkpoint group keep their positions: one record for each segment.

    All members of a group share one store, and each group and topic needs its own. Either method
    may be async or plain. They are called only inside the consumer's receives and its `save()`, on
    the caller's thread or loop, and what they raise comes out of that call.

    Example:
        class MemoryStore(dict):
            def load(self, segment_id):
                return self.get(segment_id)

            def save(self, positions):
                self.update(positions)
    """

    def load(self, segment_id: int, /) -> Awaitable[bytes | None] | bytes | None:
        """Return the bytes that any member has last saved for this segment, or None."""

    def save(self, positions: Mapping[int, bytes], /) -> object:
        """Store these bytes by their segments' ids, and keep the records of all other segments.

        Inside `consumer.save()` it may join the caller's database transaction. A receive can call
        it too, and then it must commit by itself.
        """


def require_store(store: CheckpointStore | None) -> CheckpointStore:
    if store is None:
        raise ValueError("group= needs a store=, through which its members hand positions over")
    if isinstance(store, type):
        raise TypeError(f"store must be an instance, not the class {store.__name__}")
    for method in "load", "save":
        if not callable(getattr(store, method, None)):
            raise TypeError(
                "store must have load(segment_id) and save(positions), and "
                f"{type(store).__name__} has no {method}"
            )
    return store


def is_async_store(store: CheckpointStore) -> bool:
    return inspect.iscoroutinefunction(store.load) or inspect.iscoroutinefunction(store.save)


def not_in_a_group() -> RuntimeError:
    return RuntimeError("save() needs group= and store=; without a group, store checkpoint()")


class StoreCalls:
    """The calls of the store that one receive or one `save()` is to make, one after another.

    The caller's side makes them, so that the I/O thread runs none of the application's code. If a
    call raises or is cancelled, the rest is simply dropped, and is due again the next time.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def next(self, result: object) -> StoreCall | None:
        """On the I/O thread: take the last call's result, at first None, and give the next call."""
        try:
            return self._steps.send(result)
        except StopIteration:
            return None


def make_plain_calls(next_call: Callable[[object], StoreCall | None]) -> bool:
    """Make the calls that `StoreCalls.next` gives. Returns False if one turns out to be async.

    Only its result shows that of a plain function that returns an awaitable, such as a lambda.
    """
    result = None
    while (call := next_call(result)) is not None:
        if inspect.isawaitable(result := make_call(call)):
            if inspect.iscoroutine(result):
                result.close()
            return False
    return True


# The store is the application's code, so Ctrl-C must be able to interrupt it.


@trio.lowlevel.disable_ki_protection
def make_call(call: StoreCall) -> object:
    return call()


@trio.lowlevel.disable_ki_protection
async def finish_call(call: Awaitable[object]) -> object:
    return await call
