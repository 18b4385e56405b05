"""Records what a release offers, so that the tests in this folder hold later code to it.

Run it once for each release, from the root of the repository, and commit the folder that it writes:

    .venv/bin/python -m tests.released.record COMMIT

It unpacks that commit, imports dagwatch and broker_sim from there, and writes two files to
tests/released/VERSION-COMMIT. `interface.json` has the names, arguments, commands and metrics.
`pickles.json` has pickles that the release made, each with what the release saw in the value.

A record is never edited: when a test here fails, it is the code that must change.
"""

import base64
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.released.compare import FOLDER

PROTOCOLS = (2, 5)


def main(commit):
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit], cwd=FOLDER.parents[1])
        subprocess.run(["tar", "-x", "-C", checkout, "--exclude=tests"], input=archive, check=True)
        sys.path.insert(0, checkout)

        # Imported only now, so that they come from the release.
        import dagwatch
        from tests.released.interface import PACKAGES, describe_interface

        records = {"interface": describe_interface(), "pickles": dict(_pickle_samples())}
        for name, module in sys.modules.items():
            if name.partition(".")[0] in PACKAGES:
                assert Path(module.__file__).is_relative_to(checkout), module

    folder = FOLDER / f"{dagwatch.__version__}-{commit}"
    folder.mkdir(exist_ok=True)
    for name, record in records.items():
        # One line for each thing, so that two records can be compared with diff.
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(each)}" for key, each in record.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
        print(f"{len(record):,} entries in {folder / name}.json")


def _pickle_samples():
    from tests.released.values import describe_value, make_samples

    for name, value in make_samples().items():
        try:
            pickles = {protocol: pickle.dumps(value, protocol) for protocol in PROTOCOLS}
        except (NotImplementedError, TypeError, AttributeError, pickle.PicklingError) as error:
            print(f"Left out, because this release cannot pickle it: {name} ({error})")
            continue
        texts = {protocol: base64.b64encode(data).decode() for protocol, data in pickles.items()}
        yield name, {"facts": describe_value(value), "pickles": texts}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
