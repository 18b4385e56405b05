"""The faults that the copier scenario must catch."""

from unittest.mock import patch

from dagwatch._consume.process.key_scheduler import KeyScheduler
from dagwatch._consume.transactional.aborted_inputs import Inputs
from dagwatch._consume.transactional.participant import TransactionalAcks
from dagwatch._consume.transactional.pending_acks import PendingAckSearch
from dagwatch._consume.transactional.segment_transactions import SegmentTransactions
from dagwatch._produce.batching import BatchAccumulator
from dagwatch._produce.segment_producer import SegmentProducer
from dagwatch._produce.transactional import TransactionalSends
from dagwatch._transactions.transaction import Transaction

from ..plants import Plants
from .scenario import CopierRun

plant = Plants(CopierRun)


@plant(TransactionalSends, "store_sends")
async def commit_does_not_wait_for_receipts(_, self):
    self._buffer.retire_staging()
    self._end_lingering()


@plant(BatchAccumulator, "pop_ready", "ordered", "loop", "slow_storage")
def transactional_entries_are_in_flight_together(pop_ready, self, is_prepared):
    with patch.object(self, "_on_trial", {}), patch.object(self, "in_flight", {}):
        return pop_ready(self, is_prepared)


@plant(
    SegmentProducer,
    "_fail_transactional_in_flight",
    "reset",
    "ambush",
    "one_segment",
    "no_deduplication",
)
def send_in_doubt_is_written_again(*_):
    pass


@plant(Transaction, "_abort", "isolate", "ambush")
def commit_under_way_is_called_aborted(_, self, reason, cause=None):
    if self._error is None:
        self._note_abort(reason, cause)


@plant(TransactionalAcks, "_send", "exact", "sigkill", "ambush")
def acks_are_sent_only_after_the_commit(_, self, segment, _marked):
    self._sent_to.append(segment)


@plant(Inputs, "bring_again", "abort", "loop")
def aborted_inputs_do_not_come_again(*_):
    pass


@plant(SegmentTransactions, "acknowledge", "exact", "unload_input", "ambush")
def committed_ids_are_not_remembered(acknowledge, self, marked):
    if self.awaited:  # the attachment has ended during the commit
        for entry_acks, bits in marked.items():
            self._segment.acks.unmark(entry_acks, bits)
    else:
        acknowledge(self, marked)


@plant(
    SegmentTransactions, "close_for_abort", "queue", "expire_transactions", "ambush", "no_latency"
)
def abort_leaves_a_shared_consumer_attached(*_):
    pass


@plant(PendingAckSearch, "finds_any", "ordered", "sigkill", "ambush", "loop", "one_segment")
async def successor_overtakes_hidden_messages(_, _self, jumps):
    jumps.clear()
    return False


@plant(KeyScheduler, "_finish_otherwise", "process", "abort", "queue")
def process_acknowledges_after_an_abort(finish_otherwise, self, worker, message, error):
    worker.transaction = None
    finish_otherwise(self, worker, message, error)


@plant(TransactionalSends, "end")
def producer_keeps_ended_transactions(*_):
    pass
