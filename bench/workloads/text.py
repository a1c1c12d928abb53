"""Raw JSON Lines, shuffled, through gigatoken's gpt2, and packed into 32 rows of 2,048."""

import itertools
import json
import os
from functools import cache, partial
from pathlib import Path

import numpy as np

from bench.contenders import CORES, Contender, in_processes, ours
from bench.workloads import packing

BATCH, LENGTH, END = 32, 2048, 50256
UNIT = "tokens"
SECONDS = 4
consume = packing.consume


def write(folder: Path, text: Path | None, files: int = 32, documents: int = 1500) -> Path:
    """Files of 6 MB with documents of about 4 kB, which are cut from the text or from our docs."""
    from tokenizers import Tokenizer

    pages = [text] if text else sorted(Path(__file__).parents[2].glob("docs/*.md"))
    prose = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    rng = np.random.default_rng(0)
    folder.mkdir()
    Tokenizer.from_pretrained("openai-community/gpt2").save(str(folder / "tokenizer.json"))
    for number in range(files):
        starts = rng.integers(max(len(prose) - 7000, 1), size=documents)
        stops = starts + rng.integers(1000, 7000, documents)
        texts = (prose[start:stop] for start, stop in zip(starts, stops, strict=True))
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{number:02}.jsonl").write_text("".join(lines))
    return folder


def paths(data):
    return sorted(map(str, Path(data["text"]).glob("*.jsonl")))


@cache
def load(library, folder):
    if library == "gigatoken":
        import gigatoken

        return gigatoken.Tokenizer(f"{folder}/tokenizer.json")
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{folder}/tokenizer.json")


def with_ours(data, library, stream=False):
    import functional_loader as fl
    from functional_loader.sources import JsonLines, read_json_lines

    files = paths(data)
    pages = fl.stream(files, read_json_lines) if stream else fl.source(JsonLines(files))
    tokens = pages.shuffle().map(fl.tokenize(load(library, data["text"]), end=END))
    return ours(tokens.pack(LENGTH, split=True).batch(BATCH, "wrap"))


class Lines:
    """The lines of the files by their offsets, since Grain has no reader of JSON Lines."""

    def __init__(self, files):
        self.places = []
        for path in files:
            with open(path, "rb") as file:
                edges = itertools.accumulate(map(len, file), initial=0)
                self.places += [(path, *pair) for pair in itertools.pairwise(edges)]

    def __len__(self):
        return len(self.places)

    def __getitem__(self, index):
        path, start, stop = self.places[index]
        return os.pread(_descriptor(path), stop - start, start)


@cache
def _descriptor(path):
    return os.open(path, os.O_RDONLY)


def tokenize_line(library, folder, line):
    tokenizer, text = load(library, folder), json.loads(line)["text"]
    if library == "gigatoken":
        ids = tokenizer.encode(text)
    else:
        ids = tokenizer.encode_batch_fast([text])[0].ids
    return {"tokens": np.concatenate([ids, [END]], dtype=np.int32)}


def with_grain(data, library, processes):
    import grain

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    lines = grain.MapDataset.source(Lines(paths(data))).seed(0).shuffle().repeat()
    tokens = lines.map(partial(tokenize_line, library, data["text"]))
    rows = grain.experimental.ConcatThenSplitIterDataset(
        tokens.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"tokens": LENGTH},
    )
    return in_processes(rows.batch(BATCH), processes)


def bare_loop(data):
    """Reads in stored order, parses and tokenises. It makes no segments and no positions."""
    tokenizer, end = load("gigatoken", data["text"]), np.array([END], np.uint32)
    size, left = BATCH * LENGTH, end[:0]
    filled = {"segment_ids": np.ones(size, np.int32)}
    for path in itertools.cycle(paths(data)):
        documents = [left]
        with open(path, "rb") as file:
            for line in file:
                documents += tokenizer.encode(json.loads(line)["text"]), end
        left = np.concatenate(documents)
        while len(left) >= size:
            yield {"tokens": left[:size].reshape(BATCH, LENGTH), **filled}
            left = left[size:]


def contenders(library):
    own, peer = partial(with_ours, library=library), partial(with_grain, library=library)
    return [
        Contender("functional_loader", "ours", own),
        Contender("as a stream", "ours", partial(own, stream=True)),
        Contender("Grain, inline", "peer", partial(peer, processes=False)),
        Contender("Grain, processes", "peer", partial(peer, processes=True)),
    ]


CONTENDERS = [*contenders("gigatoken"), Contender("a bare loop", "limit", bare_loop, CORES)]
