"""Price each order of one topic into an invoice on another exactly once, whatever kills this.

    python examples/exactly_once.py pulsar://localhost:6650 http://localhost:8080 orders invoices

An order is JSON such as {"quantity": 3, "cents": 250}. A batch's acks and its invoices are one
transaction, so both take effect or neither does. The brokers need
`transactionCoordinatorEnabled=true`.

Several workers share the keys, if each has its own name as a fifth argument. One that is restarted
takes its old name again, or else a key could fall out of order after a kill.
"""

import signal
import sys
from dataclasses import dataclass

import trio

import dagwatch
from dagwatch.schemas import Json

# If this process is killed, its transaction holds up the invoices' readers for so many seconds.
LIFETIME = 10


@dataclass
class Order:
    quantity: int
    cents: int


@dataclass
class Invoice:
    total_cents: int


async def main(url: str, admin_url: str, source: str, target: str, name: str) -> None:
    async with (
        dagwatch.open_client(url, admin_url=admin_url) as client,
        client.open_stream_consumer(source, "invoicing", name=name, schema=Json(Order)) as orders,
        client.open_producer(target, create=True, schema=Json(Invoice)) as invoices,
    ):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: orders.stop())
        while batch := await orders.receive_batch(100):
            try:
                async with client.open_transaction(lifetime=LIFETIME) as transaction:
                    # The acks come first, so that any abort brings the whole batch again.
                    orders.ack_all(batch, transaction=transaction)
                    for order in batch:
                        invoice = Invoice(order.value.quantity * order.value.cents)
                        await invoices.enqueue(invoice, key=order.key, transaction=transaction)
                print(f"committed {len(batch)}", flush=True)
            except dagwatch.TransactionAbortedError as error:  # any lost connection can cause one
                print(error, file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    url, admin_url, source, target, name = [*sys.argv, "worker"][1:6]
    try:
        trio.run(main, url, admin_url, source, target, name)
    except (dagwatch.DagwatchError, ValueError) as error:
        sys.exit(str(error))
