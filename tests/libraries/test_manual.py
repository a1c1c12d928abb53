import json
import re
import subprocess
import sys

import datasets
import deltalake
import lance
import pyarrow as pa
import pytest
from litdata.streaming import Cache
from PIL import Image

from tests.docs.blocks import RECIPES, ROOT, RUN, run_script


@pytest.fixture
def data(hub, tmp_path):
    """What the manual takes for granted, each written by its own library."""
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    pets = {"image": [Image.new("RGB", (8, 8))] * 2, "label": [0, 1]}
    made = datasets.Dataset.from_dict(pets, datasets.Features(features))
    made.to_parquet(tmp_path / "pets/data/train-00000-of-00001.parquet")
    hub.push("owner/pets", tmp_path / "pets")
    rows, others = pa.table({"id": range(10)}), pa.table({"id": [77]})
    lance.write_dataset(rows, tmp_path / "rows.lance")
    lance.write_dataset(others, tmp_path / "rows.lance", mode="append")
    for table, mode in [(others, "error"), (rows, "overwrite"), (others, "append")]:
        deltalake.write_deltalake(tmp_path / "rows.delta", table, mode=mode)
    chunks = Cache(str(tmp_path / "rows.lit"), chunk_size=4)
    for number in range(10):
        chunks[number] = {"id": number}
    chunks.done()
    chunks.merge()


@pytest.mark.filterwarnings("ignore")
def test_the_blocks_that_need_other_libraries_run_with_the_rest_of_their_page(data, tmp_path):
    page = ROOT / "docs/readers.md"
    blocks = json.dumps(re.findall(r"(?ms)^```python\n(.*?)^```$", page.read_text()))
    command = [sys.executable, "-c", RUN, str(page)]
    done = subprocess.run(command, input=blocks, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore")
def test_the_recipe_reads_lance_litdata_and_delta(data, tmp_path):
    run_script(RECIPES / "other_libraries.py", folder=tmp_path)
