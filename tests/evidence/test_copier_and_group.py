"""The quick part of the copier and group scenarios: a few seeds, and every planted fault."""

import logging

import pytest

from tests.evidence.copier import plants as copier_plants
from tests.evidence.copier.scenario import CopierRun
from tests.evidence.group import plants as group_plants
from tests.evidence.group.scenario import GroupRun
from tests.evidence.planted import hunt
from tests.evidence.seeds import failure_of

each_scenario = pytest.mark.parametrize("scenario", [CopierRun, GroupRun], ids=lambda s: s.name)

# For each plant, a seed that catches it, and how its failure may begin. If a change of the client
# gives that seed another run, the hunt goes on from there, and only takes longer.
CATCHES = {
    "commit_does_not_wait_for_receipts": (1, "outcome"),
    "transactional_entries_are_in_flight_together": (144, "order"),
    "send_in_doubt_is_written_again": (341, "outcome"),
    "commit_under_way_is_called_aborted": (106, "outcome"),
    "acks_are_sent_only_after_the_commit": (713, "repeat"),
    "aborted_inputs_do_not_come_again": (3, ("delivery", "order")),
    "committed_ids_are_not_remembered": (667, "repeat"),
    "abort_leaves_a_shared_consumer_attached": (
        375,
        "a client broke a rule: an abort with pending acks",
    ),
    "successor_overtakes_hidden_messages": (9044, "order"),
    "process_acknowledges_after_an_abort": (35, "delivery"),
    "producer_keeps_ended_transactions": (0, "leftovers"),
    "child_begins_before_its_parent_is_finished": (1, "order"),
    "position_is_loaded_without_the_fence": (34, "repeat"),
    "fence_is_dropped_before_the_save": (104, "repeat"),
    "record_covers_what_is_only_decoded": (37, ("delivery", "order")),
    "successor_ignores_the_record": (13, ("repeat", "record")),
    "late_save_moves_the_record_back": (353, "record"),
    "pruned_segment_is_finished_in_silence": (205, "delivery"),
}


@each_scenario
@pytest.mark.parametrize("seed", range(5))
def test_a_seed_passes_every_check(scenario, seed):
    if error := failure_of(scenario(seed)):
        raise error


@each_scenario
def test_a_seed_tells_the_same_story_again(scenario):
    first, second = runs = [scenario(2, logging.DEBUG) for _ in range(2)]
    for run in runs:
        run.execute()
    assert first.story() == second.story()


@pytest.mark.parametrize("name", copier_plants.plant | group_plants.plant)
def test_a_planted_fault_is_caught(name):
    first_seed, check = CATCHES[name]
    assert str(hunt(name, first_seed)[2]).startswith(check)
