import gzip
from functools import partial

import pytest

import functional_loader as fl
from functional_loader.errors import SourceError
from functional_loader.sources import TextLines, lines, read_text_lines
from tests.pipeline.running import epoch
from tests.sources.writers import write

TEXT = "Title:\n  indented \n\n\ufefb\n\na\u2028b\x85c\x0cd\re\nlast é\n"
LINES = ["Title:", "  indented ", "\ufefb", "a\u2028b\x85c\x0cd\re", "last é"]
PARAGRAPHS = ["\n".join(LINES[:2]), LINES[2], "\n".join(LINES[3:])]
both_readers = pytest.mark.parametrize("reader", [TextLines, read_text_lines])


@both_readers
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT[:-1],
        TEXT.replace("\n", "\r\n"),
        "\n\n" + TEXT.replace("\n\n", "\n \t\n\r\n\n") + "\n ",
        "\ufeff" + TEXT,
        "\ufeff\n" + TEXT.replace("\n", "\n\ufeff"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, reader, text):
    path = write(tmp_path / "x.txt", text.encode())
    assert list(reader(path)) == LINES
    assert list(reader(path, paragraphs=True)) == PARAGRAPHS


@both_readers
@pytest.mark.parametrize("paragraphs", [False, True])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("utf-16"), "encoded as UTF-16"),
        (TEXT.encode("utf-16-be"), "encoded as UTF-16"),
        (b"one\rtwo\r", "CR alone"),
        ("one\n\ntwo\ncafé\n".encode("latin-1"), "x.txt, line 4: byte 4 is not UTF-8"),
    ],
)
def test_a_file_that_is_not_utf8_lines_is_refused(tmp_path, reader, paragraphs, data, message):
    with pytest.raises(SourceError, match=message):
        list(reader(write(tmp_path / "x.txt", data), paragraphs=paragraphs))


@both_readers
def test_a_paragraph_past_the_limit_is_refused(tmp_path, reader, monkeypatch):
    monkeypatch.setattr(lines, "LINE_LIMIT", 10)
    path = write(tmp_path / "x.txt", b"a\n\n" + b"line\n" * 3)
    with pytest.raises(SourceError, match="no blank line from line 3 on"):
        list(reader(path, paragraphs=True))
    assert len(list(reader(path))) == 4


def test_a_paragraph_is_named_by_its_first_line_and_ends_with_its_file(tmp_path):
    write(tmp_path / "texts/a.txt", b"one\n\ntwo\nthree\n")
    write(tmp_path / "texts/b.TXT", b"four")
    source = TextLines(tmp_path / "texts", paragraphs=True)
    assert list(source) == ["one", "two\nthree", "four"]
    assert source.record_name(1) == "a.txt, line 3"


def test_compressed_files_are_read_as_a_stream_only(tmp_path):
    write(tmp_path / "texts/a.txt.gz", gzip.compress(TEXT.encode()))
    write(tmp_path / "texts/sizes.json", b"{}")
    read = partial(read_text_lines, paragraphs=True)
    assert epoch(fl.stream(tmp_path / "texts", read)) == PARAGRAPHS
    with pytest.raises(SourceError, match="read_text_lines"):
        TextLines(tmp_path / "texts/a.txt.gz")
