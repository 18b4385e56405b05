"""Celery tasks that publish to Pulsar, with one client in each child of the prefork pool.

    cd examples
    export DAGWATCH_URL=pulsar://localhost:6650 CELERY_BROKER_URL=redis://localhost
    celery -A celery_worker worker
    celery -A celery_worker call celery_worker.bill --args '["ada", 42]'

A child closes its client when Celery replaces it or shuts it down, which sends what is still
queued.
"""

import os
from typing import NamedTuple

from celery import Celery
from celery.signals import worker_process_init

from dagwatch import blocking

app = Celery("celery_worker")


class Producers(NamedTuple):
    invoices: blocking.Producer
    audit: blocking.Producer


producers: Producers


@worker_process_init.connect
def connect(**_: object) -> None:
    """Celery calls this in each child. A client opened at import would not survive the fork."""
    global producers
    # Celery kills a child that takes 4 s to start, so this does not wait for a connection.
    client = blocking.open_client(os.environ["DAGWATCH_URL"], fail_fast=False)
    producers = Producers(
        invoices=client.open_producer("invoices", create=True),
        audit=client.open_producer("audit", create=True, linger=10),
    )


@app.task
def bill(customer: str, amount: int) -> None:
    # Nobody waits for the audit trail, so it goes out in the background.
    producers.audit.enqueue(f"billing {customer}".encode())
    # The task succeeds only once the invoice is stored.
    producers.invoices.send(str(amount).encode(), key=customer)
