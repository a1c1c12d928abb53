"""Sources and samples from pandas, Arrow and Pillow."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import functional_loader as fl
from tests.pipeline.running import epoch, first


def test_a_data_frame_is_read_by_position_with_each_columns_dtype():
    frame = pd.DataFrame(
        {
            "n": np.array([1, 2, 3], np.int8),
            "x": [0.5, 1.5, 2.5],
            "text": ["a", "b", "c"],
            "kind": pd.Categorical(["u", "v", "u"]),
            "when": np.array([1, 2, 3], "M8[ns]"),
            "list": [[1, 2], [3, 4], [5, 6]],
        },
        index=[9, 0, 4],
    )
    batch = first(fl.source(frame)[::-1].batch(2))
    assert (batch["text"], batch["kind"]) == (["c", "b"], ["u", "v"])
    assert {name: (batch[name].tolist(), batch[name].dtype) for name in ("n", "x", "when")} == {
        "n": ([3, 2], "int8"),
        "x": ([2.5, 1.5], "float64"),
        "when": ([3, 2], "M8[ns]"),
    }
    assert batch["list"].tolist() == [[5, 6], [3, 4]]


def test_a_missing_value_does_not_round_the_integers_beside_it():
    assert epoch(fl.source(pd.Series([2**60 + 1, None], dtype="Int64"))) == [2**60 + 1, None]


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(fl.PipelineError, match="two columns"):
        fl.source(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_an_arrow_table_gives_dicts(make):
    table = make({"n": [1, 2, 3], "ids": [[1], [2], [3]], "t": list("abc")})
    batch = first(fl.source(table)[[2, 0]].batch(2))
    assert batch["n"].tolist() == [3, 1]
    assert (batch["ids"].tolist(), batch["t"]) == ([[3], [1]], ["c", "a"])


@pytest.mark.parametrize("column", [pa.array([1, 2]), pa.chunked_array([[1], [2]])])
def test_an_arrow_column_gives_values_and_not_arrow_scalars(column):
    assert first(fl.source({"n": column}).batch(2))["n"].tolist() == [1, 2]


def test_pillow_images_stay_objects_and_are_copied_for_a_map():
    def paint(image):
        image.putpixel((0, 0), 255)
        return image

    images = [Image.new("L", (2, 2)), Image.new("L", (3, 2))]
    batch = first(fl.source(images).map(paint).batch(2))
    assert [image.getpixel((0, 0)) for image in batch + images] == [255, 255, 0, 0]
