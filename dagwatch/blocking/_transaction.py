"""Transactions, for plain code."""

from typing import Self

from .._threads.transaction import TransactionBridge, TransactionFace
from ._waiting import CallTimeout, await_done


class Transaction(TransactionFace):
    """Sends and acks that take effect together, or not at all.

    Get one from `Client.open_transaction`, use it in `with`, and pass it as `transaction=`.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        bridge = self._bridge
        try:
            if error is None:
                bridge.commit()
            else:
                bridge.give_up()
            bridge.ended.wait()
        except BaseException:
            bridge.give_up()
            raise
        if error is None:
            bridge.ended.result()


def begin_transaction(bridge: TransactionBridge, timeout: float | None) -> Transaction:
    deadline = CallTimeout(timeout, "the transaction did not begin")
    try:
        bridge.open()
        await_done(bridge.opened, deadline)
        return Transaction(bridge)
    except BaseException:
        bridge.give_up()
        raise
