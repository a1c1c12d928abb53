import gzip
import subprocess
import tarfile
import tracemalloc

import pytest

import functional_loader as fl
from functional_loader.errors import SourceError
from functional_loader.sources import Tar, read_tar
from functional_loader.sources.tar import members as tar_members
from functional_loader.storage.file_set import FileSet
from tests.sources.writers import COMPRESSORS, mutations, tar_bytes, write

MEMBERS = [("a.jpg", b"A" * 700), ("a.cls", b"1"), ("b.jpg", b"B" * 512), ("b.cls", b"")]
SAMPLES = [
    {"__key__": "a", "jpg": b"A" * 700, "cls": b"1"},
    {"__key__": "b", "jpg": b"B" * 512, "cls": b""},
]
both_readers = pytest.mark.parametrize("reader", [Tar, read_tar])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.tar"


@both_readers
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_key_ends_at_the_base_names_first_dot(path, reader, format):
    long = "d" * 90 + "/é" + "n" * 80
    members = [("./v1.2", tarfile.DIRTYPE, ""), ("./v1.2/a.seg.png", b"1"), ("v1.2/a.JPG", b"2")]
    write(path, tar_bytes([*members, (long + ".txt", b"3"), ("../up.txt", b"4")], format))
    assert list(reader(path)) == [
        {"__key__": "v1.2/a", "seg.png": b"1", "jpg": b"2"},
        {"__key__": long, "txt": b"3"},
        {"__key__": "../up", "txt": b"4"},
    ]


@both_readers
def test_clutter_makes_no_sample(path, reader):
    clutter = [(name, b"x") for name in ("._a.jpg", ".DS_Store", "__MACOSX/a.jpg", "LICENSE")]
    members = [MEMBERS[0], *clutter, ("pipe.txt", tarfile.FIFOTYPE, ""), *MEMBERS[1:]]
    assert list(reader(write(path, tar_bytes(members)))) == SAMPLES


@both_readers
def test_archives_joined_end_to_end_are_read_whole(path, reader):
    assert list(reader(write(path, tar_bytes(MEMBERS[:2]) + tar_bytes(MEMBERS[2:])))) == SAMPLES


def epoch(pipeline):
    samples, state = [], pipeline.init()
    while not state.epoch:
        sample, state = pipeline.step(state)
        samples.append(sample)
    return samples


def unpadded(members):
    """As Go's and Rust's writers end an archive: with two blocks of zeros and no more."""
    size = sum(512 + len(data) + -len(data) % 512 for _, data in members)
    return tar_bytes(members)[: size + 1024]


@both_readers
@pytest.mark.parametrize("first", [tar_bytes, unpadded])
@pytest.mark.parametrize("second", [tar_bytes, unpadded])
def test_joined_archives_may_be_unpadded_and_repeat_their_keys(path, reader, first, second):
    data = first(MEMBERS) + tar_bytes([]) + second(MEMBERS[2:]) + second(MEMBERS)
    assert list(reader(write(path, data))) == [*SAMPLES, SAMPLES[1], *SAMPLES]


def test_joined_archives_may_share_samples_and_keep_their_own_links(path):
    write(path, tar_bytes(MEMBERS[::2]) + tar_bytes(MEMBERS[1::2]))
    assert list(Tar(path)) == SAMPLES
    parts = [tar_bytes([("t", data), ("a.x", tarfile.LNKTYPE, "t")]) for data in (b"1", b"2")]
    assert [sample["x"] for sample in Tar(write(path, b"".join(parts)))] == [b"1", b"2"]


@both_readers
def test_a_dot_folder_holds_samples_and_a_field_may_be_named_crc(path, reader):
    names = [".cache/d/a.txt", ".cache/d/a.crc", ".git/b.idx", "d/.ipynb_checkpoints/a.txt"]
    write(path, tar_bytes([(name, b"1") for name in [*names, ".cache/d/.a.txt.crc"]]))
    assert list(reader(path)) == [{"__key__": ".cache/d/a", "txt": b"1", "crc": b"1"}]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([("m.x", b"1"), ("m.X", b"2"), ("m.y", b"3")], "a second 'x' field"),
        ([("m.__key__", b"1")], "a second '__key__' field"),
        ([("m.x", tarfile.SYMTYPE, "../elsewhere")], "not a file in the archive"),
        ([("m.x", tarfile.GNUTYPE_SPARSE, "")], "sparse"),
        ([("m.x", bytes(1001))], "the limit is 1,000"),
    ],
)
def test_a_bad_sample_costs_only_itself(path, bad, message, monkeypatch):
    monkeypatch.setattr(tar_members, "_MEMBER_LIMIT", 1000)
    source = Tar(write(path, tar_bytes([*MEMBERS[:2], *bad, *MEMBERS[2:]])))
    with pytest.raises(SourceError, match=rf"x\.tar.*{message}"):
        source[1]
    assert source.record_name(1) == "x.tar, key m"
    for pipeline in (fl.source(source), fl.stream(path, read_tar)):
        with pytest.raises(SourceError, match=r"x\.tar: the member m\."):
            epoch(pipeline)
        assert epoch(pipeline.on_error("skip")) == SAMPLES


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_stream_skips_a_repeated_key_in_workers_and_partitions(path, executor):
    write(path, gzip.compress(tar_bytes([(f"{key}.{x}", b"") for key in "abacd" for x in "xy"])))
    keys, found = fl.stream(path, read_tar, window=2), []
    for index in range(2):
        part = keys.partition(index, 2).on_error("skip")
        with fl.Loader(part, workers=1, executor=executor) as loader:
            found += [sample["__key__"] for sample, _ in loader.iterate(part.init(), steps=2)]
    assert found == list("adbc")


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_member_that_gnu_tar_stored_as_sparse_spares_the_others(path, format):
    with write(path.with_name("m.x"), b"").open("wb") as file:
        for piece in range(40):
            file.seek(piece * 2**16)
            file.write(b"data")
    write(path.with_name("n.x"), b"sound")
    options = ["--sparse", "--hole-detection=raw", f"--format={format}"]
    subprocess.run(["tar", "cf", path, *options, "m.x", "n.x"], cwd=path.parent)
    with pytest.raises(SourceError, match=r"m\.x is sparse"):
        Tar(path)[0]
    assert Tar(path)[1] == {"__key__": "n", "x": b"sound"}


def test_a_key_that_comes_again_is_not_sent_to_a_reader_that_refuses_it(path):
    write(path, tar_bytes([("a.txt", b"1"), ("b.txt", b"2"), ("a.txt", b"3")]))
    with pytest.raises(SourceError, match="a key of its own") as caught:
        list(read_tar(path))
    assert "sources.Tar" not in str(caught.value)


def test_a_stream_of_endless_entries_without_samples_is_refused(path, monkeypatch):
    monkeypatch.setattr(tar_members, "_EMPTY_LIMIT", 50)
    folders = [("d", tarfile.DIRTYPE, "")] * 40
    assert list(read_tar(write(path, tar_bytes(folders + MEMBERS + folders)))) == SAMPLES
    with pytest.raises(SourceError, match="more than 50 entries in a row"):
        list(read_tar(write(path, gzip.compress(tar_bytes(folders * 2 + MEMBERS)))))


def test_scattered_members_are_joined_or_named(path):
    write(path, tar_bytes([MEMBERS[index] for index in (0, 2, 3, 1)]))
    assert list(Tar(path)) == SAMPLES
    with pytest.raises(SourceError, match="sample a are not adjacent"):
        list(read_tar(path))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_links_within_the_archive_are_followed_or_named(path, format):
    long = "n" * 200
    links = [("d/a.txt", tarfile.SYMTYPE, "../b.txt"), ("b.txt", tarfile.LNKTYPE, "./" + long)]
    write(path, tar_bytes([(long, b"data"), *links], format))
    assert list(Tar(path)) == [{"__key__": key, "txt": b"data"} for key in ("d/a", "b")]
    with pytest.raises(SourceError, match=r"d/a\.txt is a link"):
        list(read_tar(path))


@pytest.mark.parametrize("target", ["beside.txt", "a.txt"])
def test_a_link_never_leaves_the_archive(path, target):
    write(path.with_name("beside.txt"), b"outside")
    with pytest.raises(SourceError, match="not a file in the archive"):
        Tar(write(path, tar_bytes([("a.txt", tarfile.SYMTYPE, target)])))


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_compressed_archive_streams_and_tar_says_so(path, kind):
    data = COMPRESSORS[kind](tar_bytes(MEMBERS))
    assert list(read_tar(write(path, data))) == SAMPLES
    with pytest.raises(SourceError, match=rf"{kind}.*fl\.stream\(paths, sources\.read_tar\)"):
        Tar(path)
    with pytest.raises(SourceError, match=r"x\.tar is truncated"):
        list(read_tar(write(path, data[:-3])))


@both_readers
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: b"", "truncated, or is not a tar archive"),
        (lambda data: b"text " * 200, "not a tar archive"),
        (lambda data: b"PK\3\4" + data, "zip archive"),
        (lambda data: data[:1000], r"truncated: it ends at offset 1000, in the member a\.jpg"),
        (lambda data: data[:2560], "truncated: it ends at offset 2560"),
        (lambda data: data[:2560] + b"?" + data[2561:], "bad header at offset 2560"),
        (lambda data: data[:1536] + bytes(1024) + data[2560:], "bad header at offset 1536"),
        (lambda data: data[:2560] + bytes(2**23), "zeros before the end"),
        (lambda data: tar_bytes([("a.x", b""), ("a.X", b"")]), "a second 'x' field"),
        (lambda data: tar_bytes([("a.x", tarfile.GNUTYPE_SPARSE, "")]), "sparse"),
    ],
)
def test_a_corrupt_archive_is_never_a_shorter_one(path, reader, edit, message):
    with pytest.raises(SourceError, match=rf"x\.tar.*{message}"):
        list(reader(write(path, edit(tar_bytes(MEMBERS)))))


@both_readers
@pytest.mark.parametrize("size", [2**30, 2**60, -1024])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.XHDTYPE])
def test_a_false_size_allocates_nothing(path, reader, size, kind):
    info = tarfile.TarInfo("a.jpg")
    info.size, info.type = size, kind
    write(path, info.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match=r"x\.tar"):
            list(reader(path))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_an_archive_rewritten_at_the_same_size_is_noticed_by_an_open_source(path):
    source = Tar(write(path, tar_bytes(MEMBERS)))
    write(path, tar_bytes(MEMBERS[::-1]))
    with pytest.raises(SourceError, match="has changed"):
        source[0]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_mutated_archive_keeps_every_member_or_is_an_error(path, format):
    whole = tar_bytes([*MEMBERS, ("n" * 120 + ".txt", b"long")], format)
    for number, data in enumerate(mutations(whole, 300)):
        try:
            samples = list((read_tar if number % 3 else Tar)(write(path, data)))
        except SourceError as error:
            assert "x.tar" in str(error)
        else:  # Tar has no checksum for data or for long names, only for headers.
            assert [sample.keys() for sample in samples[:2]] == [s.keys() for s in SAMPLES]


def test_a_mutated_gzip_stream_is_right_or_an_error(path):
    for data in mutations(gzip.compress(tar_bytes(MEMBERS), mtime=0), 300):
        try:
            samples = list(read_tar(write(path, data)))
        except SourceError as error:
            assert "x.tar" in str(error)
        else:
            assert samples == SAMPLES


def test_only_the_named_fields_are_read(path, monkeypatch):
    write(path, tar_bytes([*MEMBERS, ("c.jpg", b"C")]))
    source, read = Tar(path, fields=[".CLS"]), []
    read_ranges = FileSet.read_ranges

    def counted(files, numbers, starts, stops):
        read.append(int((stops - starts).sum()))
        return read_ranges(files, numbers, starts, stops)

    monkeypatch.setattr(FileSet, "read_ranges", counted)
    labels = [{"__key__": "a", "cls": b"1"}, {"__key__": "b", "cls": b""}, {"__key__": "c"}]
    assert list(source) == labels
    assert sum(read) == 2 * tar_members.BLOCK + 1
    assert source.identity == Tar(path).identity
    assert Tar(path, fields=[])[1] == {"__key__": "b"}


def test_a_field_that_no_sample_has_is_refused(path):
    write(path, tar_bytes(MEMBERS))
    with pytest.raises(SourceError, match=r"names 'a', which no sample has.*\['jpg', 'cls'\]"):
        Tar(path, fields=["jpg", "a"])


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["a.jpg", "é.jpg", "a/" * 60 + "b.jpg", "~" * 96 + ".jpg"])
def test_headers_are_parsed_and_refused_as_by_tarfile(format, name):
    def outcome(parse, header):
        try:
            info = parse(header)
        except tarfile.HeaderError:
            return None
        return info.name, info.size, info.type

    header = tar_bytes([(name, b"data")], format)[:512]
    flipped = [header[:at] + bytes([header[at] ^ 1]) + header[at + 1 :] for at in range(512)]
    for each in header, *flipped:
        expected = outcome(lambda h: tarfile.TarInfo.frombuf(h, "utf-8", "surrogateescape"), each)
        assert outcome(tar_members._parsed, each) == expected
