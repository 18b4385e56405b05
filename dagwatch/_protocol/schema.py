"""A protobuf class for each message of pulsar.proto. Their types are in schema.pyi.

The classes are built at import from pulsar.desc. `make schema` generates that and the stub.
protoc's own Python output would demand a protobuf as new as the compiler, and would register its
names in the pool that the whole process shares.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def _load_message_classes() -> dict[str, type]:
    compiled = files(__package__).joinpath("pulsar.desc").read_bytes()
    (proto,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    file = descriptor_pool.DescriptorPool().AddSerializedFile(proto.SerializeToString())
    return {
        name: message_factory.GetMessageClass(descriptor)
        for name, descriptor in file.message_types_by_name.items()
    }


globals().update(_load_message_classes())
