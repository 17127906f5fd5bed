"""The private descriptor pool, filled from the compiled form of protos/."""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

POOL = descriptor_pool.DescriptorPool()

_compiled = (Path(__file__).parent / "generated/descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    POOL.AddSerializedFile(_file.SerializeToString())


def message_classes(file_name: str) -> dict[str, type[Message]]:
    """The top-level messages of one .proto file, by short name."""
    messages = POOL.FindFileByName(file_name).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}
