"""A brief run of the fuzzer's targets, with a fixed seed and no atheris."""

import random
from collections import Counter

import pytest

from tests.fuzz import mutations
from tests.fuzz.targets import TARGETS


# Each input of "largest" takes seconds, and the unit tests keep what it has found.
@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {"largest"}))
def test_a_changed_input_is_accepted_or_refused_with_our_own_error(name):
    target, rng, accepted = TARGETS[name], random.Random(0), Counter()
    seeds = target.seeds()
    for _ in range(2000):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            data = rng.choice([target.mutate, mutations.of_bytes])(data, rng)
        try:
            accepted[target.check(data)] += 1
        except Exception as error:
            error.add_note(f"the input was {data.hex()}")
            raise
    # Otherwise the changes no longer get past some outer check, or no longer change anything.
    assert min(accepted[True], accepted[False]) > 20
