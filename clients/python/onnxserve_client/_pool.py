"""A private descriptor pool, so that no name can clash with another package's messages."""

from importlib import resources

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

_POOL = descriptor_pool.DescriptorPool()

_compiled = (resources.files("onnxserve_client._generated") / "descriptors.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


def message_classes(file_name: str) -> dict[str, type[Message]]:
    messages = _POOL.FindFileByName(file_name).message_types_by_name
    return {name: message_factory.GetMessageClass(message) for name, message in messages.items()}
