import gzip
import io
import pickle
import struct

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.errors import LoaderError, PipelineError, SourceError
from functional_loader.sources import Documents, Tokens
from tests.sources.http_server import serve
from tests.sources.writers import COMPRESSORS, mutations, tar_bytes, write, write_megatron

DOCUMENTS = [[[1, 2], [3]], [[]], [[40000, 5, 6, 7]], []]


@pytest.mark.parametrize("stride", [None, 1, 3, 7])
@pytest.mark.parametrize("sizes", [[23], [9, 0, 3, 4, 17], range(2, 14)])
def test_windows_stay_within_their_file(tmp_path, sizes, stride):
    expected = []
    for number, size in enumerate(sizes):
        tokens = list(range(1000 * number, 1000 * number + size))
        np.array(tokens, np.uint16).tofile(tmp_path / f"{number:02}.bin")
        expected += [tokens[start : start + 4] for start in range(0, size - 3, stride or 4)]
    source = Tokens(tmp_path, 4, "uint16", stride)
    order = np.random.default_rng(0).integers(len(expected), size=50).tolist()
    batch = source.__getitems__(order)
    assert (len(source), batch.dtype) == (len(expected), np.uint16)
    assert batch.tolist() == [expected[index] for index in order]
    assert source.lengths.tolist() == [4] * len(expected)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u4", "<i8"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_npy_file_states_its_own_type(tmp_path, dtype, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, np.arange(7).astype(dtype), version)
    source = Tokens(tmp_path, 3)
    assert [window.tolist() for window in source] == [[0, 1, 2], [3, 4, 5]]
    assert source[0].dtype == np.dtype(dtype).newbyteorder("=")


def test_raw_tokens_may_be_named_npy_or_look_compressed(tmp_path):
    np.arange(2, dtype="u2").tofile(tmp_path / "a.npy")
    np.array([0x8B1F, 8], "<u2").tofile(tmp_path / "b.bin")
    assert Tokens(tmp_path, 2, "<u2").__getitems__([0, 1]).tolist() == [[0, 1], [0x8B1F, 8]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((4,), PipelineError, 'dtype="uint16"'),
        ((0, "u2"), PipelineError, "length must be a positive integer"),
        ((2.0, "u2"), PipelineError, "length must be a positive integer"),
        ((2, "u2", -1), PipelineError, "stride must be a positive integer"),
        ((2, "float32"), PipelineError, "integer type"),
        ((2, "tokens"), PipelineError, "integer type"),
        ((2, "u4"), SourceError, "10 bytes, which is not a whole number of uint32"),
        ((6, "u2"), SourceError, r"a\.bin, has 5"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        Tokens(write(tmp_path / "a.bin", bytes(10)), *arguments)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4), "u2"), r"shape \(4, 4\)"),
        (np.zeros(4, "f4"), "float32"),
        (np.array([{}, {}]), "object"),
        (np.zeros(4, "u4"), r"b\.npy holds uint32 tokens, but .*a\.npy holds uint16"),
    ],
)
def test_other_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", np.zeros(4, "u2"))
    np.save(tmp_path / "b.npy", array)
    with pytest.raises(SourceError, match=message):
        Tokens(tmp_path, 2)


def test_compressed_tokens_are_refused(tmp_path):
    write(tmp_path / "a.bin.gz", gzip.compress(bytes(100)))
    with pytest.raises(SourceError, match="compressed with gzip"):
        Tokens(tmp_path, 2, "u1")


def llmc(magic, version, count):
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0")


@pytest.mark.parametrize(
    ("header", "dtype"),
    [
        (llmc(20240520, 1, 4), "uint16"),
        (llmc(20240801, 7, 4), "uint32"),
        (b"LITPKDS" + struct.pack("<QBQ", 1, 4, 4), "int32"),
    ],
    ids=["llm.c", "llm.c for Llama", "lit-gpt"],
)
def test_a_header_is_no_tokens_and_states_their_type(tmp_path, header, dtype):
    data = header + np.array([5, 6, 7, 8], dtype).tobytes()
    path = write(tmp_path / "a.bin", data)
    for source in (Tokens(path, 4), Tokens(path, 4, dtype)):
        assert [(window.tolist(), window.dtype) for window in source] == [([5, 6, 7, 8], dtype)]
    with pytest.raises(SourceError, match=f"holds {dtype} tokens, as its header says"):
        Tokens(path, 4, "uint8")
    with pytest.raises(SourceError, match="truncated"):
        Tokens(write(path, data[:-4]), 1)


def test_a_state_that_counted_a_header_as_tokens_is_refused(tmp_path):
    path = write(tmp_path / "a.bin", bytes(1024 + 4096))
    as_raw = Tokens(path, 1024, "uint16")
    state = fl.source(as_raw).init()
    write(path, llmc(20240520, 1, 2048) + bytes(4096))
    source = Tokens(path, 1024, "uint16")
    assert len(source) == len(as_raw) == 2
    with pytest.raises(fl.StateMismatch, match="other data"):
        fl.source(source).step(state)


def test_the_index_beside_a_megatron_file_states_its_type(tmp_path):
    write_megatron(tmp_path / "a", [[[1, 2, 3, 70000]]], "<i4", 4)
    with serve(tmp_path) as server:
        for paths in (tmp_path, tmp_path / "a.*", f"{server.url}/a.bin?signature=1"):
            with pytest.raises(SourceError, match=r"int32 tokens, as the index.*dtype is uint16"):
                Tokens(paths, 4, "uint16")
            for dtype in (None, "uint32"):
                assert Tokens(paths, 4, dtype)[0].tolist() == [1, 2, 3, 70000]


@pytest.mark.parametrize("paths", ["", "*", "*.ds*"])
def test_datatroves_index_is_no_tokens_and_states_their_type(tmp_path, paths):
    write(tmp_path / "0.ds", np.arange(4, dtype="<u4").tobytes())
    write(tmp_path / "0.ds.index", np.array([1, 4], "<u8").tobytes())
    write(tmp_path / "0.ds.metadata", b"gpt2|4\n4\n4.00 T")
    write(tmp_path / "0.ds.loss", bytes(4))
    assert [window.tolist() for window in Tokens(tmp_path / paths, 2)] == [[0, 1], [2, 3]]
    with pytest.raises(SourceError, match="holds uint32 tokens"):
        Tokens(tmp_path / paths, 2, "uint16")


def npz():
    np.savez(file := io.BytesIO(), np.arange(9))
    return file.getvalue()


OTHERS = {
    "zip archive": npz(),
    "pickle": pickle.dumps(list(range(99)), 4),
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
    "tar archive": tar_bytes([("a.bin", bytes(8))]),
    "Megatron index": b"MMIDIDX\0\0" + bytes(25),
    "questions and answers": llmc(20240522, 1, 4),
    "litData": struct.pack("<3I", 1, 12, 16) + bytes(4),
    **{f"compressed with {kind}": compress(bytes(99)) for kind, compress in COMPRESSORS.items()},
}


@pytest.mark.parametrize("what", OTHERS)
def test_another_format_named_bin_is_no_tokens(tmp_path, what):
    with pytest.raises(SourceError, match=what):
        Tokens(write(tmp_path / "chunk-0-0.bin", OTHERS[what]), 2, "uint8")


def test_a_mutated_npy_file_is_whole_or_an_error(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(1, 13, dtype="u2"))
    for data in mutations(path.read_bytes(), 300):
        try:
            source = Tokens(write(path, data), 4)
        except LoaderError as error:
            assert "a.npy" in str(error)
        else:
            assert source.__getitems__(range(len(source))).shape == (3, 4)


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<i8", 5)])
@pytest.mark.parametrize("name", ["web.v1", "web.v1.bin", "web.v1.idx"])
def test_documents_come_whole_with_their_lengths(tmp_path, dtype, code, name):
    write_megatron(tmp_path / "web.v1", DOCUMENTS, dtype, code)
    source = Documents(tmp_path / name)
    assert [document.tolist() for document in source] == [[1, 2, 3], [], [40000, 5, 6, 7], []]
    assert source.lengths.tolist() == [3, 0, 4, 0]
    assert source[0].dtype == dtype


@pytest.mark.parametrize("sizes", [[], [3], [2, 0, 1]])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<u4", 9), ("<u8", 10)])
def test_fairseqs_index_has_a_document_for_each_sentence(tmp_path, sizes, dtype, code):
    offsets = np.cumsum([0, *sizes])[:-1].astype("<i8") * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(sizes))
    write(tmp_path / "a.idx", header + np.array(sizes, "<i4").tobytes() + offsets.tobytes())
    write(tmp_path / "a.bin", np.arange(sum(sizes), dtype=dtype).tobytes())
    source = Documents(tmp_path / "a")
    assert source.lengths.tolist() == sizes
    assert [token for document in source for token in document] == list(range(sum(sizes)))


@pytest.mark.parametrize(
    "paths",
    [
        *(".", "*", "**", "*.bin", "*.idx", "p?_text", "p{0..2}_text", "p{0,1,2}_text.bin"),
        ["p0_text", "p1_text.idx", "p2*"],
    ],
)
def test_documents_joins_the_pairs_of_a_folder_a_glob_or_a_list(tmp_path, paths, monkeypatch):
    for number, documents in enumerate([[[[1, 2]], [[3]]], [], [[[4], [5, 6]]]]):
        write_megatron(tmp_path / f"p{number}_text", documents)
    write(tmp_path / "dict.txt", b"a 1")
    monkeypatch.chdir(tmp_path)
    source = Documents(paths)
    assert [some.tolist() for some in source.__getitems__([2, 0, 1])] == [[4, 5, 6], [1, 2], [3]]
    assert (source.lengths.tolist(), source.blocks.tolist()) == ([2, 1, 3], [2, 1])
    assert source.record_name(2) == "p2_text.bin, record 0"
    assert source.identity == Documents(tmp_path).identity


def test_pairs_that_do_not_belong_together_are_refused(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    write_megatron(tmp_path / "b", DOCUMENTS, "<i4", 4)
    with pytest.raises(SourceError, match=r"b\.bin holds int32 tokens, but .*a\.bin holds uint16"):
        Documents(tmp_path)
    (tmp_path / "b.idx").unlink()
    with pytest.raises(SourceError, match=r"b\.idx does not exist"):
        Documents(tmp_path)


@pytest.mark.parametrize(
    ("extension", "edit", "message"),
    [
        ("bin", lambda data: data[:-2], r"a\.bin has 12 bytes, but .* describes 14"),
        ("idx", lambda data: data[:-8], r"a\.idx is truncated"),
        ("idx", lambda data: b"TNTIDX" + data[6:], "not a Megatron index"),
        ("idx", lambda data: data[:9] + b"\2" + data[10:], "version 2"),
        ("idx", lambda data: data[:17] + b"\7" + data[18:], "type code 7"),
        ("idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], "its header says 2213"),
        ("idx", lambda data: data[:34] + b"\1" + data[35:], "sequence 1"),
    ],
)
def test_a_corrupt_pair_is_refused_as_it_opens(tmp_path, extension, edit, message):
    prefix, path = write_megatron(tmp_path / "a", DOCUMENTS), tmp_path / f"a.{extension}"
    write(path, edit(path.read_bytes()))
    with pytest.raises(SourceError, match=message):
        Documents(prefix)


def test_a_mutated_index_loses_no_token(tmp_path):
    prefix, path = write_megatron(tmp_path / "a", DOCUMENTS), tmp_path / "a.idx"
    for data in mutations(path.read_bytes(), 400):
        write(path, data)
        try:
            documents = list(Documents(prefix))
        except SourceError as error:
            assert "a.idx" in str(error)
        else:
            assert b"".join(map(bytes, documents)) == (tmp_path / "a.bin").read_bytes()


def test_an_index_of_the_older_kind_states_the_type(tmp_path):
    write(tmp_path / "a.idx", b"TNTIDX\0\0" + struct.pack("<4Q", 1, 4, 4, 1))
    write(tmp_path / "a.bin", np.array([1, 70000], "<i4").tobytes())
    assert Tokens(tmp_path / "a.bin", 2)[0].tolist() == [1, 70000]
