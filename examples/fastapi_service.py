"""Takes orders over HTTP and totals them, with a health check and Prometheus metrics.

    pip install fastapi uvicorn '.[prometheus]'
    DAGWATCH_URL=pulsar://localhost:6650 DAGWATCH_ADMIN_URL=http://localhost:8080 \
        uvicorn --app-dir examples fastapi_service:app
    curl -X POST 'localhost:8000/orders/ada?amount=5'
    curl localhost:8000/totals localhost:8000/health localhost:8000/metrics

It starts while the broker is down, and answers 503 until that is back. The health check also fails
while an order has been stuck for STALL_SECONDS, as behind a handler that hangs. For `broker-sim`,
the admin URL is http://localhost:6652.
"""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest

import dagwatch
from dagwatch import aio, prometheus

URL = os.environ.get("DAGWATCH_URL", "pulsar://localhost:6650")
ADMIN_URL = os.environ.get("DAGWATCH_ADMIN_URL", "http://localhost:8080")
STALL_SECONDS = float(os.environ.get("STALL_SECONDS", 60))

totals = Counter[str | None]()


async def save(customer: str | None, amount: int) -> None:
    """Stands for a write to your database."""
    totals[customer] += amount


async def add_up(order: dagwatch.Message) -> None:
    try:
        amount = int(order.value or b"")
    except ValueError:
        raise dagwatch.Reject("the amount is no number") from None
    try:
        await save(order.key, amount)
    except ConnectionError:  # no fault of this order's, so it costs no attempt
        raise dagwatch.RetryLater(5) from None


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
    bad_orders = dagwatch.DeadLetter("orders-dead")
    async with (
        aio.open_client(URL, admin_url=ADMIN_URL, fail_fast=False) as client,
        client.open_producer("orders", create=True, send_timeout=2) as producer,
        client.open_stream_consumer(
            "orders", "totals", create=True, dead_letter=bad_orders
        ) as consumer,
    ):
        REGISTRY.register(collector := prometheus.Collector(client))
        backoff = dagwatch.Backoff(initial=1, maximum=60)
        worker = asyncio.create_task(
            consumer.process(
                add_up, concurrency=16, attempts=5, backoff=backoff, handler_timeout=30
            )
        )
        yield {"producer": producer, "consumer": consumer}
        consumer.stop()
        await worker
        REGISTRY.unregister(collector)


app = FastAPI(lifespan=lifespan)


@app.post("/orders/{customer}", status_code=201)
async def place_order(request: Request, customer: str, amount: int) -> dict[str, str]:
    producer: aio.Producer = request.state.producer
    try:
        message_id = await producer.send(b"%d" % amount, key=customer)
    except dagwatch.SendError as error:
        raise HTTPException(503, {"maybe_stored": error.maybe_stored}) from error
    return {"id": str(message_id)}


@app.get("/totals")
async def get_totals() -> dict[str | None, int]:
    return totals


@app.get("/health")
async def health(request: Request) -> dict[str, str]:
    for part in (request.state.producer, request.state.consumer):
        statistics: dagwatch.Statistics = part.statistics()
        if not statistics.connected or statistics.stalled_for > STALL_SECONDS:
            raise HTTPException(503, str(statistics.error or statistics.waiting_for))
    return {"status": "ok"}


@app.get("/metrics")
def metrics() -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
