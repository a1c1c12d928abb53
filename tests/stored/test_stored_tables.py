"""States that 0.2 stored over files that are now refused, or are now read otherwise.

The error names an argument, and with it the state gives the records that 0.2 gave. The
fingerprints and records here came from that release.
"""

import dataclasses

import pytest

import functional_loader as fl
from functional_loader import sources

pytest.importorskip("pyarrow", reason="The `tests` session has it; the `numpy` one has no extras.")

TWO_RECORDS = 2561206420811335
CASES = [
    (
        "a.tsv",
        'text\tn\n"Run\t0\nplain\t1\nstop."\t2\n"Dune" is long\t3\nx\t4\n',
        ("quoting=True", {"quoting": True}),
        3761359131553351,
        [
            {"text": "x", "n": 4},
            {"text": "Dune is long", "n": 3},
            {"text": "Run\t0\nplain\t1\nstop.", "n": 2},
        ],
    ),
    (
        "a.csv",
        "img/1.jpg,3\nimg/2.jpg,0\nimg/3.jpg,1\n",
        ("header=True", {"header": True}),
        TWO_RECORDS,
        [{"img/1.jpg": "img/3.jpg", "3": 1}, {"img/1.jpg": "img/2.jpg", "3": 0}],
    ),
    (
        "a.csv",
        "prompt\na cat\na dog, running\na bird, flying\na fish, swimming\n",
        ("skip_lines=2", {"skip_lines": 2}),
        TWO_RECORDS,
        [{"a dog": "a fish", "running": "swimming"}, {"a dog": "a bird", "running": "flying"}],
    ),
    (
        "a.csv",
        "town;n\nA;1.200\nB;950\n",
        ('decimal="."', {"decimal": "."}),
        TWO_RECORDS,
        [{"town": "B", "n": 950.0}, {"town": "A", "n": 1.2}],
    ),
    (
        "a.csv",
        'n\n1\n""\n5\n',
        ("keep_empty_rows=False", {"keep_empty_rows": False}),
        TWO_RECORDS,
        [{"n": 5}, {"n": 1}],
    ),
    (
        "a.csv",
        "a,n\nx,1\nTotal,1\n",
        ("skip_footer=0", {"skip_footer": 0}),
        TWO_RECORDS,
        [{"a": "Total", "n": 1}, {"a": "x", "n": 1}],
    ),
    (
        "a.jsonl",
        '[{"n": 1}]',
        ("document_is_record=True", {"document_is_record": True}),
        457199183244871,
        [[{"n": 1}]],
    ),
]


@pytest.mark.parametrize(("name", "text", "advice", "fingerprint", "records"), CASES)
def test_the_error_names_the_argument_that_resumes(
    tmp_path, name, text, advice, fingerprint, records
):
    (tmp_path / name).write_text(text)
    reader = sources.JsonLines if name.endswith(".jsonl") else sources.Csv
    state = dataclasses.replace(fl.State(7), fingerprint=fingerprint)

    def resumed(**arguments):
        pipeline = fl.source(reader(tmp_path / name, **arguments)).shuffle()
        return [record for record, _ in pipeline.iterate(state, epochs=1)]

    words, arguments = advice
    with pytest.raises((fl.SourceError, fl.StateMismatch), match=words):
        resumed()
    assert resumed(**arguments) == records
