import ast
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
    "the end mark of DOS": saved() + "\x1a",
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
        header=False,
        decimal=",",
        encoding="cp1252",
        types={"a": "string", "b": "float32"},
        fill={"b": -1},
    )
    assert records_of(source) == [{"a": "1", "b": 0.5, "c": "é"}, {"a": "2", "b": -1, "c": "5"}]
    pipeline = fl.source(source).batch(2)
    assert pipeline.step(pipeline.init())[0]["b"].dtype == np.float32
    assert records_of(read(tmp_path, "a, b\n1, x y\n")) == [{"a": 1, "b": "x y"}]


def rows_of(source):
    return repr([tuple(record.values()) for record in source])


def as_arguments(advice):
    call = ast.parse(f"Csv({advice})", mode="eval").body
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


AS_TEXT = """types={'b': "string"}"""
# Each file has two readings. The values are the advice that its error gives, and the rows then.
AMBIGUOUS = {
    'a\tb\n"Run\t0\nplain\t1\nstop."\t1\n': {
        "quoting=False": [('"Run', 0), ("plain", 1), ('stop."', 1)],
        "quoting=True": [("Run\t0\nplain\t1\nstop.", 1)],
    },
    'a\tb\n"Dune" is long\t1\n': {
        "quoting=False": [('"Dune" is long', 1)],
        "quoting=True": [("Dune is long", 1)],
    },
    'a|b\n"Dune"|1\nplain|0\n': {
        "quoting=False": [('"Dune"', 1), ("plain", 0)],
        "quoting=True": [("Dune", 1), ("plain", 0)],
    },
    'a\tb\n"Yes, sir"\t1\nsay "no"\t0\n': {"quoting=False": [('"Yes, sir"', 1), ('say "no"', 0)]},
    'a\tb\n"open\t1\n': {"quoting=False": [('"open', 1)]},
    'a,b\n"say \\"hi\\" now",1\n': {
        'escape="\\\\"': [('say "hi" now', 1)],
        "quoting=True": [('say \\hi\\" now"', 1)],
    },
    "prompt\na cat\na dog, running\na bird, flying\na fish, swimming\n": {
        'separator=""': [
            ("a cat",),
            ("a dog, running",),
            ("a bird, flying",),
            ("a fish, swimming",),
        ],
        "skip_lines=2": [("a bird", "flying"), ("a fish", "swimming")],
    },
    "prompt\na cat\nan owl\na dog, running\n": {
        'separator=""': [("a cat",), ("an owl",), ("a dog, running",)]
    },
    "# by a tool, version 2\na,b\nx,y\n": {"skip_lines=1": [("x", "y")]},
    "Sales, May\na,b\n1,2\n": {"skip_lines=1": [(1, 2)]},
    "In May,2024,,\na,b,c,d\nw,x,y,z\n": {"skip_lines=1": [("w", "x", "y", "z")]},
    "a,b\nx,1\ny,2\nTotal,3\n,\n": {
        "skip_footer=1": [("x", 1), ("y", 2)],
        "skip_footer=0": [("x", 1), ("y", 2), ("Total", 3)],
    },
    "a,b\n,\n1,2\n": {
        "keep_empty_rows=True": [(None, None), (1, 2)],
        "keep_empty_rows=False": [(1, 2)],
    },
    "a,b\nx,\n,\ny,2\n": {"keep_empty_rows=True": [("x", None), ("", None), ("y", 2)]},
    "a b\n1 2\n": {'separator=" "': [(1, 2)], 'separator=","': [("1 2",)]},
    "a;b\nx;1.200\ny;950\n": {
        'thousands="."': [("x", 1200), ("y", 950)],
        'decimal="."': [("x", 1.2), ("y", 950.0)],
    },
    "a\tb\nx\t1.200\ny\t950\n": {'thousands="."': [("x", 1200), ("y", 950)]},
    "a;b\nx;1.200.000\n": {"thousands='.'": [("x", 1200000)]},
    "a;b\nx;1.200,5\n": {"thousands='.', decimal=','": [("x", 1200.5)]},
    "a;b\nx;1 200\n": {"thousands=' '": [("x", 1200)]},
    'a,b\nx,"1,200"\ny,950\n': {
        "thousands=','": [("x", 1200), ("y", 950)],
        "decimal=',', thousands=''": [("x", 1.2), ("y", 950.0)],
        AS_TEXT: [("x", "1,200"), ("y", "950")],
    },
    "a;b\nx;1,5\ny;2\n": {"decimal=','": [("x", 1.5), ("y", 2.0)]},
    "a,b\nx,-\ny,-\nz,2\n": {"missing=['-']": [("x", None), ("y", None), ("z", 2)]},
    "a,b\nx,1\ny,2\nz,n.a.\n": {"missing=['n.a.']": [("x", 1), ("y", 2), ("z", None)]},
    "a,b\nx,$5\ny,12%\n": {AS_TEXT: [("x", "$5"), ("y", "12%")]},
    "a,b\nx,9007199254740993\ny,0.5\n": {
        AS_TEXT: [("x", "9007199254740993"), ("y", "0.5")],
        """types={'b': "float64"}""": [("x", 2.0**53), ("y", 0.5)],
    },
}


@pytest.mark.parametrize("text", AMBIGUOUS)
def test_a_file_with_two_readings_is_refused_and_each_advice_works(tmp_path, text):
    with pytest.raises(fl.SourceError, match=r"a\.csv") as refusal:
        read(tmp_path, text)
    for advice, rows in AMBIGUOUS[text].items():
        assert advice in str(refusal.value)
        assert rows_of(read(tmp_path, text, **as_arguments(advice))) == repr(rows)


@pytest.mark.parametrize(
    "text",
    [
        "img/1.jpg,3\nimg/2.jpg,0\n",
        "0\tdull plot\n1\tfine cast\n",
        "A1,4,4\nA2,6,2\n",
        "0,1\n2,3\n",
        "x,?,1.5\ny,2,3\n",
        "tom.jpg,cat\nrex.jpg,dog\n",
        "ham,see you\nspam,win now\nham,thanks\n",
        "2020-01-02,rain\n2020-01-03,sun\n",
        "Go.\tVa !\nHi.\tSalut !\n",
        "apple,red\nbanana,yellow\nplum,blue\n",
        "Alice,New York\nBob,Paris\nCarol,Rome\n",
        "apple\nbanana\ncherry\n",
        "what is your name\twie heisst du\ngood night\tgute Nacht\nthank you\tdanke\n",
    ],
)
def test_a_first_row_that_is_like_the_others_is_not_taken_for_a_header(tmp_path, text):
    with pytest.raises(fl.SourceError, match=r"line 1 looks like the rows.* names=.* header=True"):
        read(tmp_path, text)
    numbered = read(tmp_path, text, header=False)
    assert len(numbered) == text.count("\n") == len(read(tmp_path, text, header=True)) + 1
    assert rows_of(read(tmp_path, text, names=[f"c{n}" for n in numbered[0]])) == rows_of(numbered)


@pytest.mark.parametrize(
    "text",
    [
        "name,home\nalice,paris\nbob,rome\n",
        "givenNames\nalice\nbob\n",
        "en,de\ncat,katze\ndog,hund\n",
        "fruit,hue\nApple,Red\nPlum,Blue\n",
        "fruit_sort\napple\nplum\n",
        "fruit,hue\napple,red\ncherry,red\n",
        "satz\nguten morgen\ngute nacht\n",
    ],
)
def test_a_header_over_words_needs_no_argument_if_anything_sets_it_apart(tmp_path, text):
    source = read(tmp_path, text)
    assert (list(source[0]), len(source)) == (text.split("\n")[0].split(","), 2)


def test_names_do_not_turn_a_header_into_a_record(tmp_path):
    with pytest.raises(fl.SourceError, match=r"looks like a header.* header=True.* header=False"):
        read(tmp_path, "a,b\nx,1\n", names=["c", "d"])
    assert records_of(read(tmp_path, "a,b\nx,1\n", names=["c", "d"], header=True)) == [
        {"c": "x", "d": 1}
    ]


def test_a_row_of_units_is_refused_with_advice_that_works(tmp_path):
    with pytest.raises(fl.SourceError, match="holds units, pass skip_lines=2 and names="):
        read(tmp_path, "a,b\ncm,kg\n1,2\n")
    assert (
        rows_of(read(tmp_path, "a,b\ncm,kg\n1,2\n", skip_lines=2, names=["a", "b"])) == "[(1, 2)]"
    )


def test_a_decimal_comma_does_not_shrink_thousands(tmp_path):
    with pytest.raises(fl.SourceError, match=r"'1,200'.* thousands=\",\""):
        read(tmp_path, 'a,b\nx,"1,200"\ny,950\n', decimal=",")
    assert read(tmp_path, "a;b\nx;1,234\n", decimal=",")[0]["b"] == 1.234


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a\n1\n""\n\n5\n', [(1,), (None,), (5,)]),
        ("a,b\n1,?\n2,?\n3,4\n", [(1, None), (2, None), (3, 4)]),
        ("a\n9007199254740993\n12.0\n", [(9007199254740993,), (12,)]),
        ("a,b\nx,1.200\ny,15.300\n", [("x", 1.2), ("y", 15.3)]),
        ("a;b\nx;1.200\ny;0.500\n", [("x", 1.2), ("y", 0.5)]),
        ('a,b\n5" nail,1\n', [('5" nail', 1)]),
        ('a\tb\nsay "no"\t1\n', [('say "no"', 1)]),
        ('a, b\n1, "x, y"\n', [(1, "x, y")]),
        ("a\n1\n2\n3\n4\nPC 1\nA/5\nW 3\n", [(x,) for x in [*"1234", "PC 1", "A/5", "W 3"]]),
        ("land,2019,2020\nx,1,2\n", [("x", 1, 2)]),
        ("a,b\n,\nx,1\n,\n", [("x", 1)]),
        ("0,1\n0.5,1.5\n", [(0.5, 1.5)]),
        (",0,1\n0,5,6\n", [(0, 5, 6)]),
    ],
)
def test_a_file_with_one_reading_needs_no_argument(tmp_path, text, rows):
    assert rows_of(read(tmp_path, text)) == repr(rows)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("texts", [['say "no"', "plain"], ["a\tb", "two\nlines"], ['"Dune"', ""]])
def test_a_tsv_file_from_a_csv_writer_needs_no_argument(tmp_path, quoting, texts):
    rows = [(text, number) for number, text in enumerate(texts)]
    csv.writer(text := io.StringIO(), delimiter="\t", quoting=quoting).writerows(["ab", *rows])
    assert rows_of(read(tmp_path, text.getvalue())) == repr(rows)


def test_repeated_and_unnamed_columns_get_distinct_names(tmp_path):
    record = read(tmp_path, ",a,a,,a.1,\n0,1,2,3,4,\n")[0]
    assert record == {"": 0, "a": 1, "a.2": 2, "Unnamed: 3": 3, "a.1": 4}


def test_rows_of_empty_cells_are_kept_or_left_out_on_request(tmp_path):
    assert rows_of(read(tmp_path, "a,b\n,\n\n1,x\n", keep_empty_rows=True)) == repr(
        [(None, ""), (1, "x")]
    )
    assert rows_of(read(tmp_path, 'a\n""\n1\n', keep_empty_rows=False)) == repr([(1,)])


def test_another_quotation_mark_can_be_named(tmp_path):
    assert rows_of(read(tmp_path, "a,b\n'x,\"y',1\n", quote="'")) == repr([('x,"y', 1)])


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ('a,b\n"1\n",2\n3,4,5\n', {}, "line 4 has 3 cell.*not 2: '3,4,5'"),
        ("a,b\n1,2\n3", {}, "line 3 has 1 cell"),
        ('a,b\n1,"cut\n2,3\n', {}, "quote that is never closed"),
        ('a,b\n"cut\n2,3\n', {}, "quote that is never closed"),
        ("Report, May\na,b,c\n1,2,3\n", {}, "line 2 has 3 cell.* skip_lines="),
        ("a,b;c\n1,2;3\n", {}, "could be separated by ',' or by ';'"),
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
        {"thousands": ",", "decimal": ","},
        {"missing": [-999]},
        {"header": 0},
        {"escape": '"'},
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
    (tmp_path / "a.csv").write_text("a,b,tag,note\n1,2,,\n3,4,NA,x\n")
    table = sources.Csv(tmp_path / "a.csv", fill={"tag": "none", "note": None})
    assert [(row["tag"], row["note"]) for row in table] == [("none", ""), ("NA", "x")]


@pytest.mark.parametrize("rows", ["x,1\nTotal,2\nTotal,3\n", "x,y\nz,w\nTotal,recall\n"])
def test_a_last_row_called_total_is_a_record_if_that_recurs_or_it_has_no_numbers(tmp_path, rows):
    assert len(read(tmp_path, "a,b\n" + rows, header=True)) == 3


def test_one_mark_for_missing_values_needs_no_list(tmp_path):
    assert read(tmp_path, "a\n-999\n9\n", missing="-999").__getitems__([0, 1]) == [
        {"a": None},
        {"a": 9},
    ]


QUOTED_UNEVENLY = b'text\n"one"\ntwo\nsaid "three"\n'


@pytest.mark.parametrize("name", ["a.tsv", "A.TSV"])
def test_doubtful_quotes_are_refused_in_a_tsv_file_of_one_column(tmp_path, name):
    with pytest.raises(fl.SourceError, match="quoting=False"):
        sources.Csv(write(tmp_path / name, QUOTED_UNEVENLY))


@pytest.mark.parametrize("name", ["a.csv", "from.tsv/a.csv"])
def test_quotes_enclose_cells_in_a_csv_file_of_one_column(tmp_path, name):
    assert sources.Csv(write(tmp_path / name, QUOTED_UNEVENLY))[0] == {"text": "one"}


def test_empty_rows_at_the_end_of_a_table_of_numbers_are_left_out(tmp_path):
    assert len(read(tmp_path, "x,y\n1,2\n3,4\n,\n,\n")) == 2


def test_two_different_words_among_numbers_are_refused_and_three_are_text(tmp_path):
    numbers = "id,x\n" + "a,1\n" * 9 + "a,unknown\na,refused\n"
    with pytest.raises(fl.SourceError, match=r"missing=\['unknown'\]"):
        read(tmp_path, numbers)
    assert read(tmp_path, numbers + "a,other\n")[0]["x"] == "1"


def test_a_name_of_three_words_shows_a_header(tmp_path):
    assert len(read(tmp_path, "the dog name\nold grey rex\nbig black tom\nsmall red ada\n")) == 3
