import json
import random
import sys

import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import JsonLines, lines, read_json_lines
from functional_loader.storage import compression
from tests.sources.writers import COMPRESSORS, is_skippable, mutations, write

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RECORDS = [{"text": "a\u2028b\x85é\n", "x": 1}, {"text": "", "x": 0.5}, [1, None], "s", 0]
TEXT = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
both_readers = pytest.mark.parametrize("reader", [JsonLines, read_json_lines])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.jsonl"


@both_readers
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT[:-1],
        TEXT.replace("\n", "\r\n"),
        "\n" + TEXT.replace("\n", " \n\n \t\r\n") + " ",
        "\ufeff" + TEXT,
        "\ufeff\n" + TEXT.replace("\n", "\n\ufeff"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(path, reader, text):
    records = list(reader(write(path, text.encode())))
    assert records == RECORDS
    assert [type(record["x"]) for record in records[:2]] == [int, float]


@both_readers
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("utf-16"), "UTF-16"),
        (TEXT.encode("utf-16-be"), "UTF-16"),
        (("\n" + TEXT).encode("utf-16-le"), "UTF-16"),
        (TEXT.encode("utf-32"), "UTF-32"),
        ('1\n"é"\n'.encode("latin-1"), "line 2 .* byte 2 is not UTF-8"),
        (TEXT.replace("\n", "\r").encode(), "CR alone"),
        (json.dumps(RECORDS, indent=2).encode(), "one JSON document"),
        (b'1\n\n{"a": }\n', "line 3 is not valid JSON: Expecting value at column 7"),
        (b"1" * 5000 + b"\n", "line 1 is not valid JSON"),
        (b"1\n" + b"[" * 101 + b"]" * 101, "nested more than 100"),
        (b'{"a":' * 100_000 + b"\n", "nested more than 100"),
    ],
    ids=range(11),
)
def test_other_files_name_their_cause(path, reader, data, message):
    with pytest.raises(SourceError, match=rf"x\.jsonl.*{message}"):
        list(reader(write(path, data)))


def test_only_real_nesting_counts_towards_the_limit(path):
    deepest = json.loads("[" * 100 + "]" * 100)
    records = [deepest, [[1]] * 200, ["\\", '"' + "[{" * 200]]
    assert list(JsonLines(write(path, "\n".join(map(json.dumps, records)).encode()))) == records


@both_readers
def test_a_line_past_the_limit_is_refused(path, reader, monkeypatch):
    monkeypatch.setattr(lines, "LINE_LIMIT", 10)
    with pytest.raises(SourceError, match="line 2 is longer than the limit of 10 bytes"):
        list(reader(write(path, b"123456789\n1234567890\n")))


def test_a_cut_off_file_is_refused_as_it_opens(path):
    with pytest.raises(SourceError, match=r"line 2 .* may be truncated"):
        JsonLines(write(path, b'{"a": 1}\n{"a": "b'))


def test_a_bad_line_spoils_only_its_own_record(path):
    source = JsonLines(write(path, b"1\n\noops\n3\n"))
    assert source.__getitems__([2, 0]) == [3, 1]
    assert source.record_name(1) == "x.jsonl, line 3"
    with pytest.raises(SourceError) as caught:
        source[1]
    assert is_skippable(caught.value)


def test_lines_that_moved_under_an_open_source_are_noticed(path):
    source = JsonLines(write(path, b"12\n3456\n"))
    write(path, b"1234\n56\n")
    for index in range(2):
        with pytest.raises(SourceError, match="has changed"):
            source[index]


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_compressed_file_streams_and_json_lines_says_so(path, kind):
    data = COMPRESSORS[kind](TEXT.encode())
    assert list(read_json_lines(write(path, data + data))) == RECORDS * 2
    with pytest.raises(SourceError, match=rf"{kind}.*sources\.read_json_lines"):
        JsonLines(path)
    with pytest.raises(SourceError, match=r"x\.jsonl is truncated"):
        list(read_json_lines(write(path, data[:-3])))


@both_readers
@pytest.mark.parametrize(
    "text",
    [
        '[{"a": 1}, {"a": 2}]',
        '\ufeff\n [{"a": 1}, {"a": 2}]\r\n\n',
        "[1, 2]\n",
        '[{"a": 1},\n{"a": 2},\n{"a": 3}]\n',
        '[ {\n"a": 1\n} ]\n',
        '{"data": [\n{"a": 1}\n]}\n',
    ],
)
def test_one_json_document_is_never_one_record(tmp_path, reader, text):
    with pytest.raises(SourceError, match=r"a\.json is one JSON document.*jq -c"):
        list(reader(write(tmp_path / "a.json", text.encode())))


@both_readers
def test_arrays_are_records_where_the_lines_or_the_name_say_so(path, reader):
    assert list(reader(write(path.with_name("a.json"), b"[1]\n[2]"))) == [[1], [2]]
    assert list(reader(write(path, b"[1, 2]\n"))) == [[1, 2]]


@both_readers
@pytest.mark.parametrize("value", [[{"a": 1}, {"a": 2}], ["a", "b"], [[1], [2]]], ids=str)
def test_a_dumped_list_is_one_record_only_on_request(path, reader, value):
    write(path, json.dumps(value).encode())
    for _ in ("scanned", "from the cached index"):
        with pytest.raises(SourceError, match=r"one JSON document.* document_is_record=True"):
            list(reader(path))
    assert list(reader(path, document_is_record=True)) == [value]


def test_a_document_with_its_records_in_a_field_is_one_record_only_among_others(tmp_path):
    document = {"version": 1, "data": [{"a": 1}, {"a": 2}]}
    paths = [write(tmp_path / name, json.dumps(document).encode()) for name in ("a.json", "b.json")]
    with pytest.raises(SourceError, match=r"in a field.* document_is_record=True"):
        JsonLines(paths[0])
    assert list(JsonLines(paths[0], document_is_record=True)) == [document]
    assert list(JsonLines(paths)) == [document, document]


@pytest.mark.parametrize("kind", COMPRESSORS)
@pytest.mark.parametrize("at", [0, 1, 7, 12, -6])
def test_a_corrupt_stream_among_several_never_ends_the_file_early(path, kind, at):
    stream = COMPRESSORS[kind](b"1\n" * 100)
    corrupt = bytearray(stream)
    corrupt[at] ^= 0xFF
    try:
        records = list(read_json_lines(write(path, stream + corrupt + stream)))
    except SourceError as error:
        assert "x.jsonl" in str(error)
    else:  # gzip checks no time stamp, and these zstd and lz4 streams have no checksum.
        assert kind not in ("xz", "bzip2") and len(records) > 200


@pytest.mark.parametrize("zeros", [4, 2**17])
def test_padding_between_xz_streams_is_passed_over(path, zeros):
    stream = COMPRESSORS["xz"](b"1\n" * 100) + bytes(zeros)
    assert list(read_json_lines(write(path, stream * 3))) == [1] * 300


@pytest.mark.parametrize(("kind", "zeros"), [("xz", 3), ("bzip2", 4), ("zstd", 4)])
def test_zeros_where_no_padding_may_be_are_lost_data(path, kind, zeros):
    stream = COMPRESSORS[kind](b"1\n")
    assert list(read_json_lines(write(path, stream + bytes(zeros)))) == [1]
    with pytest.raises(SourceError, match="zero bytes lie between two streams"):
        list(read_json_lines(write(path, stream + bytes(zeros) + stream)))


def test_zstd_with_the_longest_window_is_read_or_says_what_it_needs(path, monkeypatch):
    writer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    write(path, writer.compress(TEXT.encode()) + writer.flush())
    assert list(read_json_lines(path)) == RECORDS
    monkeypatch.setattr(compression, "_zstd", lambda: None)
    with pytest.raises(SourceError, match=r"cannot be decompressed.*Install backports\.zstd"):
        list(read_json_lines(path))
    assert list(read_json_lines(write(path, COMPRESSORS["zstd"](TEXT.encode())))) == RECORDS


@pytest.mark.parametrize("kind", [*COMPRESSORS, "none"])
@pytest.mark.parametrize("blank", [b"\n", b" " * 200 + b"\r\n"])
def test_endless_blank_lines_are_refused(path, kind, blank, monkeypatch):
    monkeypatch.setattr(lines, "_BLANK_LIMIT", 100)
    monkeypatch.setattr(lines, "LINE_LIMIT", 1000)
    compress = COMPRESSORS.get(kind, bytes)
    reader = read_json_lines if kind in COMPRESSORS else JsonLines
    assert list(reader(write(path, compress((b"1\n" + blank * 4) * 50)))) == [1] * 50
    with pytest.raises(SourceError, match="blank from line 2 on, past the limit"):
        list(reader(write(path, compress(b"1\n" + blank * (101 if blank == b"\n" else 9)))))


def test_a_mutated_file_reads_as_the_json_module_reads_it(path):
    for number, data in enumerate(mutations(TEXT.encode(), 300)):
        reader = read_json_lines if number % 3 else JsonLines
        try:
            expected = [json.loads(line.decode()) for line in data.split(b"\n") if line.strip()]
        except ValueError:
            with pytest.raises(SourceError, match=r"x\.jsonl"):
                list(reader(write(path, data)))
        else:
            assert list(reader(write(path, data))) == expected


@both_readers
def test_every_value_is_what_the_standard_library_parses(path, reader):
    rng = random.Random(0)
    numbers = [
        f"{sign}{2**bits + n}" for bits in (53, 63, 64, 200) for n in (-1, 0, 1) for sign in " -"
    ]
    numbers += ["-0", "-0.0", "1.0", "1E2", "1e400", "1e-400", "5e-324", "NaN", "-Infinity"]
    for _ in range(5000):
        whole, fraction = (rng.randrange(10 ** rng.randrange(1, 30)) for _ in range(2))
        numbers += f"{whole}", f"-{whole}", f"{whole}.{fraction}e{rng.randrange(-340, 310)}"
    texts = [r'"\ud800"', r'"\udc00\ud83d\ude42"', r'"\ud83d\ude42\u0000\/"', '{"a":1,"b":2,"a":3}']
    stored = [f'{{"x": {value}}}' for value in numbers + texts]
    found = reader(write(path, "\n".join(stored).encode()))
    assert list(map(repr, found)) == [repr(json.loads(line)) for line in stored]
