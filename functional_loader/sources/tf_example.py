"""Parses `tf.train.Example` and `SequenceExample` with protobuf, and without TensorFlow."""

from functools import cache
from typing import Any

import numpy as np

from functional_loader._util.extras import require
from functional_loader.errors import SourceError

# TensorFlow's messages, with the fields of each in the order of their numbers. An `Example` is a
# `SequenceExample` without its second field, and protobuf stores a map as a list of entries.
_MESSAGES = {
    "BytesList": ["repeated bytes value"],
    "FloatList": ["repeated float value"],
    "Int64List": ["repeated int64 value"],
    "Feature": ["oneof BytesList bytes", "oneof FloatList float32", "oneof Int64List int64"],
    "FeatureEntry": ["optional string key", "optional Feature value"],
    "Features": ["repeated FeatureEntry entries"],
    "FeatureList": ["repeated Feature steps"],
    "FeatureListEntry": ["optional string key", "optional FeatureList value"],
    "FeatureLists": ["repeated FeatureListEntry entries"],
    "SequenceExample": ["optional Features context", "optional FeatureLists lists"],
}


def parse_example(record: bytes) -> dict[str, Any]:
    """The features of a serialised `tf.train.Example` or `SequenceExample`, sorted by name.

    A feature is an int64 array, a float32 array or a list of bytes, even if it holds one value.
    One with no type is an empty list. A feature list is a list of features, one for each step.
    """
    if not isinstance(record, bytes | bytearray | memoryview):
        raise TypeError(f"parse_example takes a record's bytes, not {type(record).__name__}.")
    message_class = _message_class()
    try:
        example = message_class.FromString(bytes(record))
        _check_fields_are_known(example)
        features = {entry.key: _values(entry.value) for entry in example.context.entries}
        lists = {
            entry.key: list(map(_values, entry.value.steps)) for entry in example.lists.entries
        }
    except (_protobuf("message").DecodeError, ValueError) as error:
        raise SourceError(f"The record is corrupt, or is no tf.train.Example: {error}.") from None
    if shared := features.keys() & lists.keys():
        raise SourceError(f"{min(shared)!r} names both a feature and a feature list.")
    return dict(sorted((features | lists).items()))


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind is None:
        _check_fields_are_known(feature)
        return []
    values = getattr(feature, kind).value
    return list(values) if kind == "bytes" else np.array(values, kind)


def _check_fields_are_known(message: Any) -> None:
    """protobuf skips unknown fields, so another kind of message would pass for an empty one."""
    for field in _protobuf("unknown_fields").UnknownFieldSet(message):
        raise ValueError(f"it has the unknown field {field.field_number}")


@cache
def _protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "tfrecord", "sources.parse_example")


@cache
def _message_class() -> Any:
    """The class of `SequenceExample`. Its pool is private, so it cannot clash with TensorFlow's."""
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(declarations, 1):
            label, kind, name = declaration.split()
            details: dict[str, Any] = {
                "label": "LABEL_REPEATED" if label == "repeated" else "LABEL_OPTIONAL"
            }
            if kind in _MESSAGES:
                details["type_name"] = kind
            else:
                details["type"] = f"TYPE_{kind.upper()}"
            if label == "oneof":
                details["oneof_index"] = 0
            message.field.add(name=name, number=number, **details)
        if message_name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    descriptor = pool.FindMessageTypeByName("SequenceExample")
    return _protobuf("message_factory").GetMessageClass(descriptor)
