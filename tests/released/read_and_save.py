"""Run by both versions: `read_and_save.py <folder or URL> [state]` prints states and batches."""

import json
import sys

import functional_loader as fl
from functional_loader import sources

root, *saved = sys.argv[1:]
readers = {"jsonl": sources.JsonLines, "tar": sources.Tar, "tfrecord": sources.TFRecord}
parts = {
    kind: fl.source(reader([f"{root}/{n}.{kind}" for n in range(2)], cache="ranges")).shuffle()
    for kind, reader in readers.items()
}
pipeline = fl.mix(parts, dict.fromkeys(parts, 1)).map(repr).filter(bool).batch(7)
state = fl.State.from_dict(json.loads(saved[0])) if saved else pipeline.skip(pipeline.init(5), 3)
batches = [batch for batch, _ in pipeline.iterate(state, steps=30)]
print(json.dumps({"package": fl.__path__[0], "state": state.to_dict(), "batches": batches}))
