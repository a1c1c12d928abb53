import struct
import zipfile
import zlib

import pytest

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import assert_every_way_reads, mutations, records_of, without_notes
from tests.sources.http_server import serve
from tests.sources.writers import write

FILES = {
    "train/dog/b.JPG": b"b" * 900,
    "train/cat/é.png": b"",
    "more/dog/b.JPG": b"c",
    "a.txt": b"a",
}
STRAY = {"__MACOSX/train/._b.JPG": b"x", "train/.DS_Store": b"x", "train/bird/": b""}


def zipped(path, files, method=zipfile.ZIP_DEFLATED, zip64=False):
    with zipfile.ZipFile(path, "a", method) as archive:
        for name, data in files.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return path


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_an_archive_reads_as_its_unpacked_folder_does(tmp_path, method, zip64):
    path = zipped(tmp_path / "a.zip", FILES | STRAY, getattr(zipfile, f"ZIP_{method}"), zip64)
    for name, data in FILES.items():
        write(tmp_path / "unpacked" / name, data)
    source, folder = sources.Zip(path), sources.Files(tmp_path / "unpacked")
    assert_every_way_reads(source, records_of(folder))
    assert (source.identity, source.record_name(0)) == (folder.identity, "a.txt in a.zip")
    images, folder = (
        sources.ImageFolder(path / "train"),
        sources.ImageFolder(tmp_path / "unpacked/train"),
    )
    assert_every_way_reads(images, records_of(folder))
    assert (images.classes, images.identity) == (["cat", "dog"], folder.identity)


def test_a_remote_member_costs_one_request(tmp_path):
    zipped(tmp_path / "a.zip", FILES)
    with serve(tmp_path) as server:
        source = sources.ImageFolder(f"{server.url}/a.zip/train")
        server.requests.clear()
        assert source.remote and source[1] == {"image": b"b" * 900, "label": 1}
        assert len(server.requests) == 1


def test_a_folder_around_the_classes_is_not_taken_for_the_only_class(tmp_path):
    path = zipped(tmp_path / "a.zip", {"pets/cat/1.jpg": b"", "pets/dog/1.jpg": b""})
    with pytest.raises(fl.SourceError, match=f"pass '{path}/pets'"):
        sources.ImageFolder(path)
    assert sources.ImageFolder(f"{path}/pets").classes == ["cat", "dog"]
    assert len(sources.ImageFolder(path, ["pets"])) == 2


def test_names_choose_members_in_their_order(tmp_path):
    path = zipped(tmp_path / "a.zip", FILES)
    write(tmp_path / "labels.csv", "file,label\nmore/dog/b.JPG,1\né.png,0\n".encode())
    table = sources.Csv(tmp_path / "labels.csv")
    pipeline = fl.source({"row": table, "image": sources.Zip(path, table.column("file"))}).batch(2)
    batch = pipeline.step(pipeline.init())[0]
    assert (batch["image"]["data"], batch["row"]["label"].tolist()) == ([b"c", b""], [1, 0])
    with pytest.raises(fl.SourceError, match=r"'b.JPG' could be .*more/dog/b.JPG or .*train/dog"):
        sources.Zip(path, ["b.JPG"])
    with pytest.raises(fl.SourceError, match=r"has no member 'b'. Its names are like 'a.txt'"):
        sources.Zip(path, members=["b"])


@pytest.mark.parametrize(
    ("stored", "name"),
    [("éé".encode(), "éé"), ("éüab".encode("cp437"), "éüab"), (rb"a\bc", "a/bc")],
)
def test_names_from_older_tools_are_understood(tmp_path, stored, name):
    path = zipped(tmp_path / "a.zip", {"NAME": b"x"})
    path.write_bytes(b"a program that unpacks it" + path.read_bytes().replace(b"NAME", stored))
    assert records_of(sources.Zip(path)) == [{"path": name, "data": b"x"}]


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_archives_follow_each_other_and_a_member_added_again_replaces_the_first(tmp_path):
    zipped(zipped(tmp_path / "1.zip", {"z": b"old"}), {"z": b"new"})
    zipped(tmp_path / "2.zip", {})
    zipped(tmp_path / "3.zip", {"a": b"last"})
    assert [record["data"] for record in sources.Zip(tmp_path)] == [b"new", b"last"]


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("flag_bits", 1, "is encrypted"),
        ("compress_type", 9, "method 9"),
        ("external_attr", 0o120777 << 16, "is a symbolic link"),
        ("file_size", 2**40, "larger than the limit"),
    ],
)
def test_members_that_cannot_be_read_are_refused_on_opening(tmp_path, field, value, said):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("member", b"x")
        setattr(archive.getinfo("member"), field, value)
    with pytest.raises(fl.SourceError, match=rf"member in .*a\.zip .*{said}"):
        sources.Zip(tmp_path / "a.zip")


def test_corruption_never_gives_other_bytes(tmp_path):
    sound, refused = zipped(tmp_path / "a.zip", FILES).read_bytes(), 0
    for number, data in enumerate([sound[:-30], *mutations(sound, 60)]):
        try:
            found = records_of(sources.Zip(write(tmp_path / f"{number}.zip", data)))
            assert {record["data"] for record in found} <= set(FILES.values())
        except fl.SourceError as error:
            assert f"{number}.zip" in str(error)
            refused += 1
    assert refused > 15


def stored_archive(path, members):
    """Writes (name, extra field, data) by hand, without Zip64. A number is a hole of that size."""
    directory = b""
    with open(path, "wb") as file:
        for name, extra, data in members:
            is_hole = isinstance(data, int)
            offset, size = file.tell(), data if is_hole else len(data)
            checksum = 0 if is_hole else zlib.crc32(data)
            sizes = (checksum, size, size, len(name), len(extra))
            fields = struct.pack("<5H3L2H", 20, 0, 0, 0, 33, *sizes)
            file.write(b"PK\3\4" + fields + name + extra)
            file.seek(size, 1) if is_hole else file.write(data)
            place = struct.pack("<3H2L", 0, 0, 0, 0, offset % 2**32)
            directory += b"PK\1\2\x14\0" + fields + place + name + extra
        counts = (len(members), len(members), len(directory), file.tell() % 2**32)
        file.write(directory + struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, *counts, 0))
    return path


def unicode_path(stored, name):
    field = struct.pack("<BL", 1, zlib.crc32(stored)) + name.encode()
    return struct.pack("<HH", 0x7075, len(field)) + field


def test_a_name_comes_from_the_unicode_path_field_unless_that_is_stale(tmp_path):
    chinese = "花/一.txt".encode("gbk")
    members = [(chinese, unicode_path(chinese, "花/一.txt"), b"1")]
    members += [(b"_.txt", unicode_path(b"_.txt", name), b"2") for name in ("α.txt", "β.txt")]  # noqa: RUF001
    members += [(b"new.txt", unicode_path(b"old.txt", "öld.txt"), b"3")]
    path = stored_archive(tmp_path / "a.zip", members)
    names = [record["path"] for record in sources.Zip(path)]
    assert names == ["new.txt", "α.txt", "β.txt", "花/一.txt"]  # noqa: RUF001
    raw = [record["path"] for record in sources.Zip(sources.allow(path, "raw names"))]
    assert raw == ["_.txt", "new.txt", chinese.decode("cp437")]


def test_offsets_that_wrapped_at_4_gib_are_repaired(tmp_path):
    holes = [(b"hole%d" % number, b"", 1500 * 2**20) for number in range(3)]
    path = stored_archive(tmp_path / "a.zip", [(b"a", b"", b"first"), *holes, (b"z", b"", b"last")])
    assert [record["data"] for record in sources.Zip(path, ["a", "z"])] == [b"first", b"last"]


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("reader", [sources.Zip, sources.ImageFolder])
def test_a_state_from_before_unicode_names_is_told_how_to_resume(tmp_path, reader, is_mixed):
    def pipeline(path):
        records = fl.source(reader(path))
        return fl.mix({"a": records}, {"a": 1}) if is_mixed else records

    names = {"花/一.jpg": "花/一.jpg".encode("gbk"), "cat/a.jpg": b"cat/a.jpg"}
    members = [(stored, unicode_path(stored, name), b"1") for name, stored in names.items()]
    path = stored_archive(tmp_path / "a.zip", members)
    before = pipeline(sources.allow(path, "raw names"))
    state = without_notes(before.init())
    with pytest.raises(fl.StateMismatch, match=r"sources\.allow\(path, 'raw names'\)"):
        pipeline(path).step(state)
    before.step(state)
    other = stored_archive(tmp_path / "b.zip", [(b"a/a.jpg", b"", b"1"), (b"b/a.jpg", b"", b"1")])
    with pytest.raises(fl.StateMismatch) as raised:
        pipeline(other).step(state)
    assert "raw names" not in str(raised.value)
