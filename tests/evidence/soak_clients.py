"""The clients of the soak, in a process of their own, so that its memory is theirs alone.

It prints a line of JSON for each send, each message handled and each measurement. It stops sending
at SIGUSR1, and closes at SIGTERM.
"""

import gc
import itertools
import json
import logging
import resource
import signal
import sys
from pathlib import Path

import trio

import dagwatch

from .leftovers import count_tasks

TOPIC = "soak"
_KEYS = [f"k{number}" for number in range(50)]
# Rounds of all keys a second. The brokers split at the one rate, and merge at the other.
_HIGH_RATE, _LOW_RATE, _PHASE_SECONDS = 8, 0.5, 50
_MEASURING_SECONDS = 5


def say(*what):
    sys.stdout.write(json.dumps(what) + "\n")


def on_event(event):
    if isinstance(event, dagwatch.Failed | dagwatch.SendFailed | dagwatch.Gap):
        say("problem", repr(event))


async def send(producer, enough):
    start = trio.current_time()
    for number in itertools.count():
        say("sent", _KEYS, number)
        await producer.enqueue_many([b"%d" % number] * len(_KEYS), keys=_KEYS)
        is_low = (trio.current_time() - start) // _PHASE_SECONDS % 2
        await trio.sleep(1 / (_LOW_RATE if is_low else _HIGH_RATE))
        if enough.is_set():
            break
    await producer.flush()
    say("flushed")


async def receive(kind, consumer):
    while batch := await consumer.receive_batch():
        say("received", kind, [(message.key, int(message.value)) for message in batch])
        if kind != "checkpoint":
            consumer.ack_all(batch)


async def follow(watch):
    async for layout in watch:
        say("layout", layout.epoch, [segment.id for segment in layout.active])


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def measure():
    while True:
        gc.collect()
        say("measured", resident_bytes(), len(gc.get_objects()), count_tasks())
        await trio.sleep(_MEASURING_SECONDS)


async def main(url, admin_url):
    def open_client():
        return dagwatch.open_client(url, admin_url=admin_url, on_event=on_event)

    enough = trio.Event()
    with trio.open_signal_receiver(signal.SIGUSR1, signal.SIGTERM) as signals:
        async with (
            open_client() as one,
            open_client() as other,
            one.open_producer(TOPIC, create=True, send_timeout=None) as producer,
            one.open_watch(TOPIC) as watch,
            one.open_queue_consumer(TOPIC, "queue") as first_worker,
            other.open_queue_consumer(TOPIC, "queue") as second_worker,
            one.open_stream_consumer(TOPIC, "stream") as first_member,
            other.open_stream_consumer(TOPIC, "stream") as second_member,
            other.open_checkpoint_consumer(TOPIC) as reader,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(send, producer, enough)
            nursery.start_soon(follow, watch)
            nursery.start_soon(measure)
            nursery.start_soon(receive, "checkpoint", reader)
            for worker, member in ((first_worker, first_member), (second_worker, second_member)):
                nursery.start_soon(receive, "queue", worker)
                nursery.start_soon(receive, "stream", member)
            while await anext(signals) != signal.SIGTERM:
                enough.set()
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    trio.run(main, *sys.argv[1:])
