"""Against protobuf's own writer, with TensorFlow's message layout."""

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import mutations, plain

FIELD = descriptor_pb2.FieldDescriptorProto
LAYOUT = {
    "BytesList": ["*value bytes"],
    "FloatList": ["*value float"],
    "Int64List": ["*value int64"],
    "Feature": ["bytes BytesList", "floats FloatList", "integers Int64List"],
    "Entry": ["key string", "value Feature"],
    "Features": ["*entry Entry"],
    "Steps": ["*feature Feature"],
    "ListEntry": ["key string", "value Steps"],
    "Lists": ["*entry ListEntry"],
    "Example": ["features Features", "lists Lists"],
}


@pytest.fixture(params=["proto2", "proto3"], ids=["one by one", "packed"])
def example(request):
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax=request.param)
    for message, fields in LAYOUT.items():
        described = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(map(str.split, fields), 1):
            label = FIELD.LABEL_REPEATED if name[0] == "*" else FIELD.LABEL_OPTIONAL
            of = {"type_name": kind} if kind in LAYOUT else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name.lstrip("*"), number=number, label=label, **of)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))

    def serialised(features, lists=None):
        entries = [{"key": key, "value": value} for key, value in features.items()]
        steps = [{"key": key, "value": {"feature": own}} for key, own in (lists or {}).items()]
        return kind(features={"entry": entries}, lists={"entry": steps}).SerializeToString()

    return serialised


def test_features_keep_their_values_and_types(example):
    integers = [0, 1, 127, 128, -1, 2**63 - 1, -(2**63), *(3**n for n in range(39))]
    features = {
        "ïds": {"integers": {"value": integers}},
        "small": {"integers": {"value": [1, 2]}},
        "floats": {"floats": {"value": [0.5, -np.inf]}},
        "bytes": {"bytes": {"value": [b"", b"\xff" * 300]}},
        "empty": {"floats": {}},
        "none": {},
    }
    parsed = sources.parse_example(example(features))
    assert list(parsed) == sorted(features)
    assert plain(parsed) == {
        "ïds": integers,
        "small": [1, 2],
        "floats": [0.5, -np.inf],
        "bytes": [b"", b"\xff" * 300],
        "empty": [],
        "none": [],
    }
    assert [parsed[key].dtype for key in ("ïds", "small", "floats", "empty")] == [
        "i8",
        "i8",
        "f4",
        "f4",
    ]


def test_a_feature_list_has_a_feature_for_each_step(example):
    steps = [{"integers": {"value": [1, -2]}}, {"integers": {}}]
    record = example({"id": steps[0]}, {"steps": steps, "no steps": []})
    expected = {"id": [1, -2], "no steps": [], "steps": [[1, -2], []]}
    assert plain(sources.parse_example(record)) == expected
    with pytest.raises(fl.SourceError, match="'id' names both"):
        sources.parse_example(example({"id": {}}, {"id": steps}))


def test_other_bytes_are_refused(example):
    sound = example({"a": {"integers": {"value": [-1, 300]}}, "b": {"floats": {"value": [1]}}})
    for bad in (sound[:-3], b"1 2 1", b"\xff\xd8\xff\xe0", b"\xff" * 20):
        with pytest.raises(fl.SourceError, match=r"corrupt, or is no tf\.train\.Example"):
            sources.parse_example(bad)
    refused = 0
    for data in mutations(sound, 300):
        try:
            sources.parse_example(data)
        except fl.SourceError:
            refused += 1
    assert refused > 100
