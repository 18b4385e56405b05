"""Plant faults in the client, one at a time and in memory only, and see the simulation catch each.

python -m tests.evidence.planted [NAME ...]
"""

import argparse
import sys

from . import traffic_plants
from .copier import plants as copier_plants
from .group import plants as group_plants
from .seeds import SpinError, failure_of, headline
from .stale_plants import WatchedPlant, seeds_for

PLANTS = traffic_plants.plant | copier_plants.plant | group_plants.plant
_MOST_SEEDS = 500


def hunt(name, first_seed=0):
    """The number of seeds tried, the last of them, and its failure or None."""
    watched = WatchedPlant(PLANTS[name])
    for tried, seed in enumerate(seeds_for(PLANTS[name], first_seed), 1):
        error = watched.failure_of(seed)
        if error or tried == _MOST_SEEDS:
            break
    # Anything else may be the plant's own mistake, as after a renaming.
    if not isinstance(error, AssertionError | TimeoutError | SpinError | None):
        raise error
    assert failure_of(PLANTS[name].scenario(seed)) is None, (
        f"seed {seed} fails with nothing planted"
    )
    return tried, seed, error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PLANTS))
    names, caught = parser.parse_args().names or list(PLANTS), 0
    if unknown := set(names) - PLANTS.keys():
        parser.error(f"there is no fault named {min(unknown)}")
    for name in names:
        tried, seed, error = hunt(name)
        caught += error is not None
        verdict = f"caught by seed {seed}: {headline(error)}" if error else "MISSED"
        print(f"{name}, {tried} tried, {verdict}", flush=True)
    print(f"{caught} of {len(names)} caught")
    return caught == len(names)


if __name__ == "__main__":
    sys.exit(not main())
