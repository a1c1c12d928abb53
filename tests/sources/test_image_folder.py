import os
import shutil

import pytest

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import Files, ImageFolder, allow
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import touch_all


def contents(folder):
    return [(record["image"].decode(), record["label"]) for record in folder]


def test_images_come_in_path_order_with_their_folders_label(tmp_path):
    expected = [("B/z.webp", 0), ("a-b/1.PNG", 2), ("a/10.JPEG", 1), ("a/9.jpg", 1)]
    expected += [("a/_DSC1.Jpg", 1), ("a/sub/0.tif", 1)]
    touch_all(tmp_path, [name for name, _ in reversed(expected)])
    folder = ImageFolder(tmp_path)
    assert contents(folder) == expected
    assert folder.classes == ["B", "a", "a-b"]
    assert folder.labels.tolist() == [label for _, label in expected]
    assert folder.record_name(2) == "a/10.JPEG"
    assert type(folder[0]["label"]) is int


def test_clutter_makes_no_record_and_no_class(tmp_path):
    clutter = [".ipynb_checkpoints/a.jpg", "__MACOSX/cat/a.jpg", "cat/._a.jpg", "cat/.DS_Store"]
    touch_all(tmp_path, ["cat/a.jpg", "cat/notes.txt", "README.md", "annotations/a.xml", *clutter])
    folder = ImageFolder(tmp_path)
    assert (contents(folder), folder.classes) == ([("cat/a.jpg", 0)], ["cat"])


def test_links_are_followed_without_looping(tmp_path):
    touch_all(tmp_path, ["root/cat/a.jpg", "store/b.jpg"])
    links = {"dog": "../store", "cat/c.jpg": "../../store/b.jpg", "cat/here": ".", "cat/up": ".."}
    for name, target in (links | {"cat/above": "../..", "cat/self": "self"}).items():
        (tmp_path / "root" / name).symlink_to(target)
    expected = [("root/cat/a.jpg", 0), ("store/b.jpg", 0), ("store/b.jpg", 1)]
    assert contents(ImageFolder(tmp_path / "root")) == expected


def test_a_broken_link_is_an_error_and_not_a_missing_record(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/a.jpg").symlink_to("nowhere")
    with pytest.raises(SourceError, match=r"a\.jpg is a link to nothing"):
        ImageFolder(tmp_path)[0]


def test_classes_keep_labels_equal_between_folders(tmp_path):
    touch_all(tmp_path, ["train/cat/a.jpg", "train/dog/a.jpg", "val/dog/a.jpg"])
    validation = ImageFolder(tmp_path / "val", ImageFolder(tmp_path / "train").classes)
    assert contents(validation) == [("val/dog/a.jpg", 1)]
    assert validation.classes == ["cat", "dog"]
    with pytest.raises(SourceError, match="`classes` lacks, such as 'cat'"):
        ImageFolder(tmp_path / "train", classes=["dog"])


@pytest.mark.parametrize("classes", ["cat", [], [0], {"cat", "dog"}, ["cat", "cat"], 2])
def test_classes_must_be_distinct_names_in_order(tmp_path, classes):
    touch_all(tmp_path, ["cat/a.jpg"])
    with pytest.raises(PipelineError, match="classes"):
        ImageFolder(tmp_path, classes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "root/ does not exist"),
        (["root"], "Not a directory"),
        (["root/cat/a.txt"], "holds no images"),
        (["root/a.jpg", "root/cat/a.jpg"], r"root/a\.jpg is in no class folder"),
    ],
)
def test_a_folder_of_another_shape_is_an_error(tmp_path, names, message):
    touch_all(tmp_path, names)
    with pytest.raises(SourceError, match=message):
        ImageFolder(tmp_path / "root")


def test_joined_splits_and_images_that_would_be_left_out_are_refused(tmp_path):
    touch_all(tmp_path, ["train/cat/a.jpg", "train/cat/b.HEIC", "val/cat/a.jpg", "_tmp/a.jpg"])
    with pytest.raises(SourceError, match=r"several splits.*b\.HEIC"):
        ImageFolder(tmp_path)
    assert ImageFolder(allow(tmp_path, "splits", "extensions")).classes == ["train", "val"]
    touch_all(tmp_path, ["train/cat/b.jpg"])
    assert len(ImageFolder(tmp_path / "train")) == 2


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "val"),
        ("Training", "Testing"),
        ("train2017/images", "val2017/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("test_data/train", "test_data/valid"),
    ],
)
def test_labels_that_differ_from_the_training_folders_are_refused(tmp_path, train, val):
    touch_all(tmp_path, [f"{train}/cat/1.jpg", f"{train}/dog/1.jpg", f"{val}/dog/1.jpg"])
    with pytest.raises(SourceError, match=r"'dog' would have the label 0 .* has 1 .*classes="):
        ImageFolder(tmp_path / val)
    classes = ImageFolder(tmp_path / train).classes
    assert ImageFolder(tmp_path / val, classes)[0]["label"] == 1


@pytest.mark.parametrize("val", [["cat"], ["cat", "dog", "owl"], ["unknown"]])
def test_labels_that_agree_with_the_training_folders_are_accepted(tmp_path, val):
    touch_all(tmp_path, ["train/cat/1.jpg", "train/dog/1.jpg", "train/archive/notes.txt"])
    touch_all(tmp_path, [f"val/{name}/1.jpg" for name in val])
    assert ImageFolder(tmp_path / "val").classes == val


def test_labels_are_compared_in_archives_and_buckets_too(tmp_path, monkeypatch):
    touch_all(tmp_path / "bucket", ["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg"])
    touch_all(tmp_path / "bucket", ["train/owl/1.jpg", "val/owl/1.jpg"])
    archive = shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "bucket")
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        for root in (f"{archive}/val", "s3://bucket/val"):
            with pytest.raises(SourceError, match="'dog' would have the label 0"):
                ImageFolder(root)


@pytest.mark.parametrize("reader", [ImageFolder, Files])
@pytest.mark.parametrize("change", ["edit", "replace"])
def test_a_file_that_changes_during_the_run_is_an_error(tmp_path, reader, change):
    touch_all(tmp_path, ["in/cat/a.jpg", "in/dog/b.jpg", "older.jpg"])
    os.utime(tmp_path / "in/dog/b.jpg", (2**32, 2**32))  # A camera with a wrong date.
    source = reader(tmp_path / "in")
    assert len(list(source)) == 2
    if change == "edit":
        (tmp_path / "in/cat/a.jpg").write_bytes(b"IN/CAT/A.JPG")
    else:
        os.replace(tmp_path / "older.jpg", tmp_path / "in/cat/a.jpg")
    with pytest.raises(SourceError, match=r"a\.jpg has changed"):
        source[0]


def test_a_chmod_is_no_change(tmp_path):
    touch_all(tmp_path, ["cat/a.jpg"])
    source = ImageFolder(tmp_path)
    (tmp_path / "cat/a.jpg").chmod(0o600)
    assert contents(source) == [("cat/a.jpg", 0)]


def test_a_bucket_named_for_a_split_is_not_compared_with_another_bucket(tmp_path, monkeypatch):
    touch_all(tmp_path, ["train/cat/1.jpg", "train/dog/1.jpg", "val/dog/1.jpg"])
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        assert list(ImageFolder("s3://val").classes) == ["dog"]
        assert not any(path.startswith("/train") for _, path, _ in server.requests)
