import os
from pathlib import Path

import pytest

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import Files, JsonLines
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import find
from tests.sources.writers import touch_all, write

SORTED = ["B.txt", "_b.txt", "a-b/x.txt", "a.txt", "a/10.txt", "a/9.txt", "a/z/deep.bin", "é.txt"]


def names(paths):
    root, locations, _ = find(paths)
    return list(map(FileSet(root, locations, None, None).name, range(len(locations))))


def test_a_folder_gives_its_files_in_code_point_order(tmp_path):
    touch_all(tmp_path, reversed(SORTED))
    assert find(tmp_path).locations == [str(tmp_path / name) for name in SORTED]
    assert list(Files(tmp_path)) == [{"path": name, "data": name.encode()} for name in SORTED]


def test_hidden_files_and_markers_are_left_out_unless_named(tmp_path):
    hidden = [".DS_Store", "._a", ".git/x", "__MACOSX/a", "_SUCCESS", "_metadata", "a.crc"]
    touch_all(tmp_path, ["a", "Thumbs.db", "_temporary/0/part", "_committed_12", *hidden])
    os.mkfifo(tmp_path / "pipe")
    assert names(tmp_path) == names(tmp_path / "*") == ["a"]
    assert names(tmp_path / "._a") == ["._a"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.txt", ["B.txt", "_b.txt", "a.txt", "é.txt"]),
        ("*/*.txt", ["a-b/x.txt", "a/10.txt", "a/9.txt"]),
        ("**/*.bin", ["a/z/deep.bin"]),
        ("a/**", ["10.txt", "9.txt", "z/deep.bin"]),
        ("a/?.txt", ["9.txt"]),
        ("[a]-*", ["a-b/x.txt"]),
        ("a/{9..10}.txt", ["9.txt", "10.txt"]),
        ("{a,B}.txt", ["a.txt", "B.txt"]),
        ("{a/{9..10},B}.txt", ["a/9.txt", "a/10.txt", "B.txt"]),
        ("{B,a{,-b/x}}.txt", ["B.txt", "a.txt", "a-b/x.txt"]),
        ("a/**/*.{bin,txt}", ["z/deep.bin", "10.txt", "9.txt"]),
    ],
)
def test_globs_select_files_below_their_fixed_folder(tmp_path, pattern, expected):
    touch_all(tmp_path, SORTED)
    assert names(tmp_path / pattern) == expected


def test_choices_vary_more_slowly_than_ranges_and_count_once():
    assert names("https://one.invalid/{0..1}{a,b,a}.x") == ["0a.x", "1a.x", "0b.x", "1b.x"]


def test_brackets_in_a_real_name_are_no_glob(tmp_path):
    touch_all(tmp_path, ["[v1]/a[0].txt", "v/a0.txt"])
    for paths in ("[v1]", "[v1]/*.txt", "[v1]/a[0].txt"):
        assert names(tmp_path / paths) == ["a[0].txt"]


def test_braces_in_a_real_folder_or_in_a_query_are_text(tmp_path):
    touch_all(tmp_path, ["{a,b}/0.txt", "{a,b}/1.txt", "a/2.txt"])
    for paths in ("{a,b}", "{a,b}/*.txt", "{a,b}/{0,1}.txt"):
        assert names(tmp_path / paths) == ["0.txt", "1.txt"]
    urls = find("https://one.invalid/{a,b}.tar?q={1,2}").locations
    assert urls == [f"https://one.invalid/{name}.tar?q={{1,2}}" for name in "ab"]


def test_a_list_keeps_its_order_and_tells_equal_base_names_apart(tmp_path):
    touch_all(tmp_path, ["ab/x", "ac/x", "ac/y"])
    paths = [tmp_path / "ac", str(tmp_path / "ab/x"), (tmp_path / "ac/x").as_uri()]
    assert names(paths) == ["ac/x", "ac/y", "ab/x", "ac/x"]


def test_urls_are_named_without_host_or_signature():
    urls = ["https://me:word@one.invalid/d/a%20b.tar?sig=s", "https://two.invalid/e/c.tar"]
    assert (find(urls).locations, names(urls)) == (urls, ["a b.tar", "c.tar"])
    assert names(Path("https://one.invalid/d/p-{08..10}.tar")) == [
        "p-08.tar",
        "p-09.tar",
        "p-10.tar",
    ]


def test_a_name_that_is_not_utf8_is_read(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    touch_all(tmp_path, [name])
    assert list(Files(tmp_path)) == [{"path": name, "data": b"caf\xe9"}]


def test_a_folder_gives_the_formats_own_files_where_it_has_any(tmp_path):
    for name in ("mixed/a.JSONL", "mixed/b.jsonl-00000-of-00001", "bare/a", "bare/b.json"):
        write(tmp_path / name, b"1\n")
    touch_all(tmp_path, ["mixed/README.md", "mixed/a.jsonl.md5"])
    assert list(JsonLines(tmp_path / "mixed")) == list(JsonLines(tmp_path / "bare")) == [1, 1]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "missing does not exist"),
        ("missing/*", "missing/ does not exist"),
        ("*.tar", r"No file matches .*\*\.tar"),
        ("empty", "no file at or in .*empty"),
        ("links", "broken is a link to nothing"),
        ("a{0..99999999}", "from 1 to 1,000,000 files"),
        ("{a,b}" * 40, "at most 10,000 choices"),
    ],
)
def test_paths_that_name_nothing_are_an_error(tmp_path, path, message):
    touch_all(tmp_path, ["empty/.keep", "links/a"])
    (tmp_path / "links/broken").symlink_to("nowhere")
    with pytest.raises(SourceError, match=message):
        Files(tmp_path / path)


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        ([], SourceError, "empty list"),
        ("", SourceError, "empty string"),
        ("ftp://host.invalid/a", SourceError, "Cannot read ftp://"),
        (3, PipelineError, "not int"),
        ([None], PipelineError, "not NoneType"),
        ({"a", "b"}, PipelineError, "sorted"),
    ],
)
def test_what_is_no_path_is_refused(paths, error, message):
    with pytest.raises(error, match=message):
        Files(paths)
