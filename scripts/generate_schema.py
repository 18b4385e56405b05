"""Compile pulsar.proto to its descriptor and type stubs. With --check, only compare."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from grpc_tools import protoc

PROTOCOL = Path(__file__).resolve().parent.parent / "dagwatch" / "_protocol"


def compile_schema() -> dict[Path, bytes]:
    with TemporaryDirectory() as scratch:
        descriptor = Path(scratch, "pulsar.desc")
        outputs = [f"--descriptor_set_out={descriptor}", f"--pyi_out={scratch}"]
        if protoc.main(["protoc", f"--proto_path={PROTOCOL}", *outputs, "pulsar.proto"]):
            sys.exit("pulsar.proto does not compile")
        stubs = Path(scratch, "pulsar_pb2.pyi").read_bytes()
        return {
            PROTOCOL / "pulsar.desc": descriptor.read_bytes(),
            PROTOCOL / "schema.pyi": b"# Generated from pulsar.proto by `make schema`.\n" + stubs,
        }


def main() -> None:
    for path, content in compile_schema().items():
        if "--check" not in sys.argv:
            path.write_bytes(content)
        elif path.read_bytes() != content:
            sys.exit(f"{path.name} does not match pulsar.proto; run `make schema`")


if __name__ == "__main__":
    main()
