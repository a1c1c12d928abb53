import csv
import gzip
import io

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import assert_every_way_reads, records_of
from tests.sources.http_server import serve
from tests.sources.writers import write

ROWS = [
    {"id": "007", "count": 1, "score": 2.0, "ok": True, "text": 'a, "b";\n\nc'},
    {"id": "12", "count": -2, "score": 0.5, "ok": False, "text": "NA"},
    {"id": "3", "count": 3, "score": 1e-7, "ok": True, "text": ""},
]


def saved(**dialect):
    writer = csv.DictWriter(
        text := io.StringIO(), list(ROWS[0]), **{"lineterminator": "\n", **dialect}
    )
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def read(folder, text, **options):
    data = text if isinstance(text, bytes) else text.encode()
    return sources.Csv(write(folder / "a.csv", data), **options)


FORMS = {
    "clean": saved(),
    **{repr(mark): saved(delimiter=mark) for mark in ";\t|"},
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "BOM": "\ufeff" + saved(),
    "CRLF": saved().replace("\n", "\r\n"),
    "CR": saved().replace("\n", "\r"),
    "no last line end": saved()[:-1],
    "empty rows": "\n,,,,\n" + saved(lineterminator="\r").replace("\r", "\n\n,,,,\n  \n,,\n"),
    "a title": "Report for May\n\n" + saved(delimiter=";"),
    "a title in a cell": '"Report, for\nMay",,,,\n,,,,\n' + saved(),
    "Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "a last separator": saved(lineterminator="\r").replace("\r", ",\n"),
    "gzip": gzip.compress(saved().encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, form):
    assert repr(records_of(read(tmp_path, FORMS[form]))) == repr(ROWS)


def test_files_are_joined_by_column_name_from_a_server_too(tmp_path):
    write(tmp_path / "1.csv", b"a,b\n1,2\n")
    write(tmp_path / "2.CSV", b"a,b\n")
    write(tmp_path / "3.tsv", b"b\ta\n0.5\tx\n4\ty\n")
    expected = [{"a": "1", "b": 2.0}, {"a": "x", "b": 0.5}, {"a": "y", "b": 4.0}]
    assert_every_way_reads(source := sources.Csv(tmp_path), expected)
    assert (source.record_name(2), list(source.blocks)) == ("3.tsv, record 1", [1, 2])
    with serve(tmp_path) as server:
        assert records_of(sources.Csv(f"{server.url}/3.tsv", ["a"])) == [{"a": "x"}, {"a": "y"}]
    assert len(sources.Csv(tmp_path / "2.CSV")) == 0


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["+1", " 2 "], [1, 2]),
        (["1", str(2**63)], [np.uint64(1), np.uint64(2**63)]),
        (["1", str(2**64)], ["1", str(2**64)]),
        (["0x1F", "2"], ["0x1F", "2"]),
        (["0", "0.5", "nan"], [0.0, 0.5, float("nan")]),
        (["2020-01-02", "2020-01-03"], ["2020-01-02", "2020-01-03"]),
        (["a;b", "c", "d"], ["a;b", "c", "d"]),
    ],
)
def test_a_type_never_loses_what_a_cell_says(tmp_path, cells, values):
    assert repr([record["x"] for record in read(tmp_path, "\n".join(["x", *cells]))]) == repr(
        values
    )


def test_the_last_row_of_a_long_file_decides_the_type_of_the_first(tmp_path):
    source = read(tmp_path, "x,y\n" + f'1,"{"y" * 9000}\n"\n' * 2000 + "0.5,z\n")
    assert (len(source), repr(source[0]["x"])) == (2001, "1.0")


def test_options_say_what_a_file_cannot(tmp_path):
    source = read(
        tmp_path,
        "skip;this\n1;0,5;é\n2;;5\n".encode("cp1252"),
        names=["a", "b", "c"],
        skip_lines=1,
        decimal=",",
        encoding="cp1252",
        types={"a": "string", "b": "float32"},
        fill={"b": -1},
    )
    assert records_of(source) == [{"a": "1", "b": 0.5, "c": "é"}, {"a": "2", "b": -1, "c": "5"}]
    pipeline = fl.source(source).batch(2)
    assert pipeline.step(pipeline.init())[0]["b"].dtype == np.float32
    assert records_of(read(tmp_path, "a, b\n1, x y\n")) == [{"a": 1, "b": "x y"}]


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("a;b\n1;2\n3;0,5\n", {}, "'b' looks like numbers.*record 1 has '0,5'.* decimal="),
        ("a;b\n1;1.234\n", {"decimal": ","}, "record 0 has '1.234'"),
        ("a,b\n1,2\n2,3\nTotal,5\n", {}, "record 2 has 'Total'"),
        ("a,b\n1,\n2,NA\n3,4\n", {}, r"has nulls in \['b'\]"),
        ("1,2.5\n3,4\n", {}, "header .* begins with a number.* names="),
        ("0,7,e1dc\n1,4,ab42\n", {}, "header .* begins with a number.* names="),
    ],
)
def test_a_doubtful_reading_warns(tmp_path, text, options, said):
    with pytest.warns(UserWarning, match=said):
        read(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ('a,b\n"1\n",2\n3,4,5\n', {}, "line 4 has 3 cell.*not 2: '3,4,5'"),
        ("a,b\n1,2\n3", {}, "line 3 has 1 cell"),
        ('a,b\n1,"cut\n2,3\n', {}, "quote that is never closed"),
        ('a,b\n"cut\n2,3\n', {}, "quote that is never closed"),
        ("Report, May\na,b,c\n1,2,3\n", {}, "line 2 has 3 cell.* skip_lines="),
        ("a,b;c\n1,2;3\n", {}, "could be separated by ',' or by ';'"),
        ("In May,2024,,\na,b,c,d\n1,2,3,4\n", {}, "line 1 leaves several.* skip_lines="),
        ("a,a\n1,2\n", {}, "more than one column named 'a'"),
        ("a\né\n".encode("cp1252"), {}, "not utf-8 text.* encoding="),
        ("a\n1\n".encode("utf-16"), {}, "not utf-8 text.* encoding="),
        ("a\n1\n".encode("utf-16-le"), {}, "not utf-8 text.* encoding="),
        ("\n\n", {}, "is empty"),
        ("a\n1\n300\n", {"types": {"a": "uint8"}}, "record 1 has '300' in 'a', not a uint8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, options, said):
    with pytest.raises(fl.SourceError, match=rf"a\.csv.*{said}"):
        read(tmp_path, text, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"separator": "\\t"},
        {"types": {"b": "int8"}},
        {"types": {"a": "number"}},
        {"fill": {"a": 0.5}},
        {"encoding": "klingon"},
        {"skip_lines": -1},
        {"separator": 9},
        {"decimal": ""},
        {"decimal": None},
        {"decimal": "1"},
        {"types": "string"},
        {"encoding": None},
    ],
    ids=str,
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(fl.PipelineError, match=next(iter(options))):
        read(tmp_path, "a\n1\n", **options)


def test_bad_names_are_not_blamed_on_columns(tmp_path):
    with pytest.raises(fl.PipelineError, match=r"^names must be a list of distinct names"):
        read(tmp_path, "1,2\n", names=["a", "a"])


def test_fill_replaces_the_empty_cells_of_text_too(tmp_path):
    (tmp_path / "a.csv").write_text("0,1,tag,note\n1,2,,\n3,4,NA,x\n")
    table = sources.Csv(tmp_path / "a.csv", fill={"tag": "none", "note": None})
    assert [(row["tag"], row["note"]) for row in table] == [("none", ""), ("NA", "x")]
