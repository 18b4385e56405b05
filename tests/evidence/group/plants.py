"""The faults that the group scenario must catch."""

from unittest.mock import patch

from dagwatch._checkpoint.claim import Claim
from dagwatch._checkpoint.fence import Fence
from dagwatch._checkpoint.group_reader import GroupReader
from dagwatch._checkpoint.store_access import StoreAccess

from ..plants import Plants
from .scenario import GroupRun

plant = Plants(GroupRun)


@plant(GroupReader, "_select", "split", "several")
def child_begins_before_its_parent_is_finished(select, self, layout):
    def all_unfinished(layout, finished):
        return layout.segments.keys() - finished

    with patch("dagwatch._checkpoint.group_reader.readable", all_unfinished):
        return select(self, layout)


@plant(Fence, "__init__", "gentle")
def position_is_loaded_without_the_fence(init, self, *arguments):
    init(self, *arguments)
    self._subscription = self._consumer_name  # which excludes nobody


@plant(Claim, "revoke", "gentle")
def fence_is_dropped_before_the_save(revoke, self):
    revoke(self)
    self.drop_fence()


@plant(Claim, "progress", "sigkill")
def record_covers_what_is_only_decoded(progress, self, _):
    return progress(self, {})


@plant(Claim, "begin", "sigkill")
def successor_ignores_the_record(begin, self, _):
    begin(self, None)


@plant(StoreAccess, "_check_record", "stall", "isolate", "several")
def late_save_moves_the_record_back(*_):
    return iter(())


@plant(GroupReader, "_end_with_a_gap", "prune", "split")
def pruned_segment_is_finished_in_silence(end_with_a_gap, self, segment_id):
    with patch.object(self.losses, "report_gap"):
        end_with_a_gap(self, segment_id)
