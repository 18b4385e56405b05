"""Fuzz one parser, guided by coverage: `python -m tests.fuzz TARGET`. It needs atheris.

An input that fails is saved in the current folder. Pass it as `--replay` to run it alone.
"""

import argparse
import random
import resource
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dagwatch"]):
    from tests.fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--memory-mib", type=int, default=1024)
    parser.add_argument("--replay", type=Path, metavar="FILE")
    options = parser.parse_args()
    target = TARGETS[options.target]

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.5:
            return atheris.Mutate(data, max_size)
        return target.mutate(data, rng)[:max_size]

    # On address space, so that an allocation counts even if it is never touched.
    resource.setrlimit(resource.RLIMIT_AS, (options.memory_mib * 2**20,) * 2)
    if options.replay:
        print("accepted" if target.check(options.replay.read_bytes()) else "refused")
        return
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        flags = [f"-max_total_time={options.seconds}", "-max_len=4096", "-timeout=120"]
        flags += ["-print_final_stats=1", "-report_slow_units=120", "-len_control=0"]
        atheris.Setup([sys.argv[0], corpus, *flags], target.check, custom_mutator=mutate)
        atheris.Fuzz()


main()
