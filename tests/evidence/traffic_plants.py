"""The faults that the traffic scenario must catch."""

import math
from dataclasses import replace
from unittest.mock import patch

import trio

from dagwatch import ConnectError, Producer
from dagwatch._checkpoint.segment_reader import SegmentReader
from dagwatch._checkpoint.topic_reader import TopicReader
from dagwatch._consume.acks import EntryAcks
from dagwatch._consume.assignment import LineageAssignment
from dagwatch._consume.flow import Budget
from dagwatch._consume.handed_out import HandedOut
from dagwatch._consume.health import Health
from dagwatch._consume.pending_chunks import PendingChunks
from dagwatch._consume.rewinds import Rewinds
from dagwatch._consume.stream_assignment import StreamAssignment
from dagwatch._consume.subscribed_segment import SubscribedSegment
from dagwatch._consume.subscription_type import EXCLUSIVE
from dagwatch._model.routing import hash_key
from dagwatch._net.dial import KeptAliveStream
from dagwatch._produce.batch import Batch
from dagwatch._produce.batching import BatchAccumulator
from dagwatch._produce.buffer import SendBuffer
from dagwatch._produce.encoding import EntryEncoder
from dagwatch._produce.memory_limit import MemoryLimit
from dagwatch._produce.router import Router
from dagwatch._produce.seal_recovery import SealRecovery
from dagwatch._produce.segment_producer import SegmentProducer
from dagwatch._session.link import Link
from dagwatch._session.lookup import LookupService
from dagwatch._session.pool import ConnectionPool
from dagwatch._session.session import Session
from dagwatch._topic.dag_watch import DagWatch, PartitionPoll

from .plants import Plants
from .scenario import Run

plant = Plants(Run)


@plant(DagWatch, "attach", "outage", "split")
def watch_is_not_looked_up_again(attach, self, connection):
    attach(self, connection) if self.layout is None else self.served()


@plant(DagWatch, "expect", "drop", "split")
def lost_layout_goes_unnoticed(*_):
    pass


@plant(Session, "_link_to_attach_on", "move_segment")
def segment_keeps_its_first_broker(link_to_attach_on, self, route):
    if self.locate() is not None:
        route = vars(self).setdefault("first_route", route)
    return link_to_attach_on(self, route)


@plant(KeptAliveStream, "receive_some", "silence")
async def dead_connection_goes_unnoticed(receive_some, self, max_bytes=None):
    self._heard_at = math.inf
    try:
        return await receive_some(self, max_bytes)
    except ConnectError:
        await trio.sleep_forever()


@plant(LineageAssignment, "select", "checkpoint", "split")
def reader_takes_children_before_parents(_, self, layout):
    return {n: EXCLUSIVE for n, reader in self._segment_consumers.items() if not reader.is_done}


@plant(StreamAssignment, "select", "stream", "split")
def member_takes_children_before_parents(select, self, layout):
    return dict.fromkeys(self._segment_consumers, EXCLUSIVE) | select(self, layout)


@plant(SubscribedSegment, "_make_messages", "crash", "queue")
def ack_on_prefetch(make_messages, self, entry, contents):
    self._queue_ack(EntryAcks(entry.entry_id, 0))  # the application still gets its messages
    return make_messages(self, entry, contents)


@plant(SubscribedSegment, "step", "stream", "join")
def hand_over_does_not_wait_for_acks(step, self):
    step(self)
    if self.is_releasing:
        self._close()


@plant(TopicReader, "snapshot", "checkpoint", "leave")
def checkpoint_covers_what_is_only_fetched(snapshot, self):
    state = snapshot(self)
    for segment_id, reader in self.segment_consumers.items():
        state.segments[segment_id] = reader.state._replace(position=reader.progress.fetched)
    return state


@plant(SegmentReader, "_note_loss", "checkpoint", "trim")
def trim_is_not_reported(*_):
    pass


@plant(SegmentProducer, "detach", "cut")
def written_counts_as_stored(detach, self, connection):
    while self.accumulator.in_flight:
        self._context.pending_sends.stored(self.accumulator.in_flight.popitem()[1], None)
    detach(self, connection)


@plant(Router, "add", "split")
def new_sends_overtake_a_hand_over(add, self, *arguments):
    with patch.object(self, "_hand_overs", []):
        return add(self, *arguments)


@plant(SendBuffer, "add_if_room")
def new_sends_overtake_staged_ones(add_if_room, self, *arguments):
    with patch.object(self, "staged", None):
        return add_if_room(self, *arguments)


@plant(SealRecovery, "_examine", "split", "cut")
def sealed_segment_is_not_searched(examine, self, *arguments):
    with patch.object(self._producer, "producer_name", "another"):
        examine(self, *arguments)


@plant(Batch, "maybe_stored", "delay")
def timeout_claims_not_stored(*_):
    return False


@plant(MemoryLimit, "has", "outage")
def producer_ignores_its_budget(*_):
    return True


@plant(Budget, "__init__", "pause")
def consumer_ignores_its_budget(init, self, options):
    init(self, replace(options, max_buffer_bytes=2**30))


@plant(Router, "stop")
def task_outlives_its_producer(stop, self):
    stop(self)
    self._watch.pool.start_soon(trio.sleep_forever)


@plant(ConnectionPool, "lookups", "proxy")
def lookup_goes_over_a_bridge(_, self):
    return self.service


@plant(Link, "_serve", "proxy")
async def watch_is_not_bridged(serve, self, *arguments):
    with patch("dagwatch._net.handshake.is_from_proxy", return_value=False):
        return await serve(self, *arguments)


@plant(LookupService, "command", "listeners")
def lookup_names_no_listener(command, self, name, **options):
    lookup = command(self, name, **options)
    lookup.ClearField("advertised_listener_name")
    return lookup


@plant(Rewinds, "note_attachment", "stream", "split", "seek")
def rewound_parent_is_not_checked(*_):
    pass


@plant(SubscribedSegment, "_on_entry", "queue", "split", "seek")
def ended_segment_is_not_read_again(on_entry, self, entry):
    if not self.is_finished:
        on_entry(self, entry)


@plant(SegmentProducer, "_on_too_large", "max_message_size")
def refused_batch_is_not_divided(_, self, batch, cause):
    self.accumulator.pop_in_flight(batch)
    self._fail([batch], cause)


@plant(BatchAccumulator, "put_on_trial", "max_message_size")
def refused_batch_is_overtaken(*_):
    pass


@plant(EntryEncoder, "__init__", "key_shared", "join")
def classic_entry_names_no_key(init, self, *arguments, classic):
    init(self, *arguments, classic=False)


@plant(PartitionPoll, "follow", "add_partitions", "stays_classic")
def added_partitions_go_unnoticed(*_):
    pass


@plant(Router, "__init__", "classic")
def classic_hashing_is_ignored(init, self, *arguments):
    init(self, *arguments)
    self._classic_hash = hash_key


@plant(Health, "start", "hang")
def stalls_are_timed_only_by_polling(*_):
    pass


@plant(Health, "note_eviction", "hang")
def eviction_restarts_the_age(note_eviction, self, reason):
    note_eviction(self, reason)
    self._eviction = None


@plant(Producer, "_oldest_send", "delay")
def send_without_a_receipt_is_no_stall(*_):
    return None


@plant(HandedOut, "note_take_back", "stream", "join")
def withdrawn_message_counts_as_handed_out(*_):
    pass


@plant(EntryAcks, "add_chunks", "chunks", "queue")
def only_the_last_chunk_is_acknowledged(*_):
    pass


@plant(PendingChunks, "_wait_longer", "chunks", "queue", "delay")
def incomplete_message_is_acknowledged_on_a_timer(_, self, suspects):
    for message in self._still_idle(suspects):
        self._acknowledge(message)


@plant(PendingChunks, "_is_overdue", "chunks", "stream", "split")
def chunks_that_a_seal_strands_are_kept(*_):
    return False


@plant(EntryEncoder, "encode", "schemas")
def entry_names_the_first_schema(encode, self, batch, sequence_id, _):
    return encode(self, batch, sequence_id, bytes(8))
