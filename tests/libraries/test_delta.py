import deltalake
import pyarrow
import pytest

import functional_loader as fl
from functional_loader import sources


def test_a_table_with_mapped_columns_is_refused_and_the_advice_works(tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, pyarrow.table({"x": [1, 2, 3]}), configuration=mapped)
    deltalake.DeltaTable(tmp_path).delete("x = 1")
    with pytest.raises(fl.SourceError, match=r"other names.*deltalake.DeltaTable\(path\).scan"):
        sources.Parquet(tmp_path)
    pipeline = fl.source(pyarrow.table(deltalake.DeltaTable(tmp_path).scan())).batch(3)
    assert pipeline.step(pipeline.init())[0]["x"].tolist() == [2, 3]
