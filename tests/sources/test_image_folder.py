import pytest

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import ImageFolder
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
