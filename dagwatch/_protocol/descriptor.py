"""Builds the message classes from the checked-in descriptor of pulsar.proto.

protoc's own Python output would demand a protobuf as new as the compiler, and would register its
names in the pool that the whole process shares.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message


def load_message_classes() -> dict[str, type[Message]]:
    compiled = files(__package__).joinpath("pulsar.desc").read_bytes()
    (proto,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    file = descriptor_pool.DescriptorPool().AddSerializedFile(proto.SerializeToString())
    return {
        name: message_factory.GetMessageClass(descriptor)
        for name, descriptor in file.message_types_by_name.items()
    }
