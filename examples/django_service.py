"""A Django service in one file, with one client in each of Gunicorn's workers.

    cd examples
    DAGWATCH_URL=pulsar://localhost:6650 gunicorn -c gunicorn_conf.py django_service
    curl -d paid localhost:8000/orders/ada

It works with `--threads 8`, with `-k gevent` and with `--preload`. A worker that shuts down
gracefully closes its client, which sends what is still queued.
"""

import os
from typing import NamedTuple

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from dagwatch import SendError, blocking


class Producers(NamedTuple):
    orders: blocking.Producer
    visits: blocking.Producer


producers: Producers


def connect() -> None:
    """Gunicorn calls this in each worker. A client opened at import would not survive the fork."""
    global producers
    # With `fail_fast=False` a worker also starts during an outage, and connects when it can.
    client = blocking.open_client(os.environ["DAGWATCH_URL"], fail_fast=False)
    producers = Producers(
        orders=client.open_producer("orders", create=True),
        visits=client.open_producer("visits", create=True, linger=10),
    )


def place_order(request: HttpRequest, customer: str) -> JsonResponse:
    # Nobody waits for a visit, so it goes out in the background with others.
    producers.visits.enqueue(request.path.encode(), timeout=1)
    try:
        producers.orders.send(request.body, key=customer, timeout=10)
    except SendError as error:
        return JsonResponse({"maybe_stored": error.maybe_stored}, status=503)
    return JsonResponse({"customer": customer}, status=201)


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"])
urlpatterns = [path("orders/<customer>", require_POST(place_order))]
application = get_wsgi_application()
