import gzip
import struct
import zlib

import pytest

import functional_loader as fl
from functional_loader.errors import SourceError
from functional_loader.sources import TFRecord, read_tfrecord, tfrecord
from tests.sources.writers import is_skippable, mutations, tfrecord_bytes, tfrecord_checksum, write

RECORDS = [b"first", b"", bytes(range(256))]
DATA = tfrecord_bytes(RECORDS)
HUGE = struct.pack("<Q", 2**62)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tfrecord"


def test_a_record_framed_by_tensorflow_is_read(path):
    assert list(TFRecord(write(path, bytes.fromhex("01000000000000000175de4131c30c4ad6")))) == [
        b"1"
    ]


def test_a_length_that_looks_like_gzip_is_a_length(path):
    record = bytes(0x088B1F)
    assert list(TFRecord(write(path, tfrecord_bytes([record])))) == [record]


def test_corrupt_data_spoils_only_its_own_record(path):
    source = TFRecord(write(path, DATA[:-9] + b"?" + DATA[-8:]))
    assert source.__getitems__([1, 0]) == [b"", b"first"]
    with pytest.raises(SourceError, match="record 2, at offset 37, does not match") as caught:
        source[2]
    assert is_skippable(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA[:-1], "truncated.* offset 37"),
        (DATA[:25], "truncated.* offset 21"),
        (DATA[:21] + b"\1" + DATA[22:], "length at offset 21"),
        (HUGE + tfrecord_checksum(HUGE), "truncated: it has 12 bytes"),
        (b"some other file", "not a TFRecord"),
        (gzip.compress(DATA), "compressed with gzip"),
        (zlib.compress(DATA), "compressed with zlib"),
    ],
    ids=range(7),
)
def test_a_corrupt_file_is_refused_as_it_opens(path, data, message):
    with pytest.raises(SourceError, match=rf"x\.tfrecord.*{message}"):
        TFRecord(write(path, data))


def test_a_record_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(tfrecord, "_RECORD_LIMIT", 255)
    with pytest.raises(SourceError, match="offset 37 has 256 bytes, and the limit is 255"):
        TFRecord(write(path, DATA))


def test_every_mutation_is_noticed(path):
    # The format has no end marker, so a cut between two records leaves a valid file.
    valid = {tfrecord_bytes(RECORDS[:count]) for count in range(4)}
    for data in set(mutations(DATA, 100)) - valid:
        with pytest.raises(SourceError, match=r"x\.tfrecord"):
            list(TFRecord(write(path, data)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_stream_reads_a_folder_of_files_that_may_be_compressed(tmp_path, pack):
    records = [b"x" * 0x088B1F, b"", b"last"]  # The first length begins as a gzip file does.
    write(tmp_path / "data-00000-of-00001.tfrecord.gz", pack(tfrecord_bytes(records)))
    pipeline = fl.stream(tmp_path, read_tfrecord).batch(8)
    assert pipeline.step(pipeline.init())[0] == records


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data: gzip.compress(data)[:-9], ": gzip: "),
        (lambda data: gzip.compress(data[:-1]), "offset 19 is truncated"),
        (lambda data: data.replace(b"two", b"owt"), "offset 19 does not match its checksum"),
        (zlib.compress, "compressed with zlib"),
    ],
)
def test_a_stream_notices_corruption(tmp_path, spoil, said):
    path = write(tmp_path / "a.tfrecord", spoil(tfrecord_bytes([b"one", b"two"])))
    with pytest.raises(SourceError, match=said):
        list(read_tfrecord(path))
