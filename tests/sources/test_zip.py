import zipfile

import pytest

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import assert_every_way_reads, mutations, records_of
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


def test_damage_never_gives_other_bytes(tmp_path):
    sound, refused = zipped(tmp_path / "a.zip", FILES).read_bytes(), 0
    for number, data in enumerate([sound[:-30], *mutations(sound, 60)]):
        try:
            found = records_of(sources.Zip(write(tmp_path / f"{number}.zip", data)))
            assert {record["data"] for record in found} <= set(FILES.values())
        except fl.SourceError as error:
            assert f"{number}.zip" in str(error)
            refused += 1
    assert refused > 15
