"""Transactions, for plain code."""

import math
import weakref
from typing import Self

from .._model.errors import DagwatchError
from .._model.log import log
from .._threads.transaction import TransactionBridge, TransactionFace
from ._waiting import ABORT_SECONDS, CallTimeout, await_done


class Transaction(TransactionFace):
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, and pass it as `transaction=` to the sends and acks of
    that client's producers and consumers. Any number of threads may share it. It has no `close`:
    the one way to commit it is to leave its `with` block without an exception.
    """

    def __init__(self, bridge: TransactionBridge) -> None:
        super().__init__(bridge)
        self._unentered = unentered = [True]
        # Nothing leaves it if `with` was forgotten, or if Ctrl-C came just outside our own lines.
        watch = [weakref.ref(self, lambda _: bridge.give_up("its block was never left"))]

        def on_end() -> None:
            watch.clear()
            if unentered and not bridge.was_aborted:
                log.warning("%r was never used in `with`, which alone commits", core)

        core = self._core
        bridge.ended.when_done(on_end)

    def __enter__(self) -> Self:
        try:
            self._unentered.pop()
        except IndexError:
            # An inner block would commit what the outer one may yet abort.
            raise RuntimeError("a transaction has one `with` block; open another") from None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            _leave(self._bridge, error)
        except DagwatchError:
            raise
        except BaseException as interruption:
            _leave(self._bridge, interruption)
            raise


def begin_transaction(bridge: TransactionBridge, timeout: float | None) -> Transaction:
    deadline = CallTimeout(timeout, "the transaction did not begin")
    try:
        bridge.open()
        await_done(bridge.opened, deadline)
        return Transaction(bridge)
    except BaseException:
        bridge.give_up("its opening was interrupted")
        raise


def _leave(bridge: TransactionBridge, error: BaseException | None) -> None:
    is_quick = bridge.leave(error)
    # A finalizer can land on the I/O thread, which cannot wait for itself.
    if not (bridge.portal.is_inherited or bridge.portal.is_current):
        bridge.ended.wait(ABORT_SECONDS if is_quick else math.inf)
    if error is None:
        bridge.finish()
    else:
        bridge.note_outcome(error)
