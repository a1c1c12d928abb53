"""Sources for Lance, litData and Delta, through their own libraries.

Fix the data's version, since a state notices only a change of length or of files. litData stores
some values as pickles, so read only data that you trust with it.
"""

import deltalake
import lance
import litdata

import functional_loader as fl
from functional_loader import sources


class Lance:
    def __init__(self, path, version):
        self.data = lance.dataset(path, version)

    def __len__(self):
        return self.data.count_rows()

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):  # A batch in one read.
        return self.data.take(indices).to_pylist()


class LitData:
    """Hides `__iter__`, whose order depends on the number of workers."""

    def __init__(self, path):
        self.data = litdata.StreamingDataset(path)
        self.length = len(self.data)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.data[index]


def delta(path, version):
    table = deltalake.DeltaTable(path, version)
    # Later protocols can delete rows and rename columns without touching the files.
    assert table.protocol().min_reader_version == 1
    return sources.Parquet(sorted(table.file_uris()))


for source in [Lance("rows.lance", 1), LitData("rows.lit"), delta("rows.delta", 1)]:
    pipeline = fl.source(source).shuffle().batch(10)
    with fl.Loader(pipeline, workers=1) as loader:
        batch, state = loader.step(pipeline.init(seed=0))
    assert sorted(batch["id"]) == list(range(10))
