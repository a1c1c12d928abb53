import copy

import fastokens
import gigatoken
import numpy as np
import pytest
import tiktoken
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import functional_loader as fl
from tests.pipeline.running import epoch, first, lists, take

END = "<|endoftext|>"
TEXTS = ["Hello world", "", " naïve 日本語 🙂\n\n  x", "word " * 3000]
PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def as_tiktoken(tokenizer):
    vocabulary = gigatoken.Tokenizer(tokenizer).vocab
    ranks = {text: number for number, text in vocabulary.items() if number < 50256}
    return tiktoken.Encoding(
        "test", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={END: 50256}
    )


def as_fastokens(tokenizer):
    stored = tokenizer.backend_tokenizer.to_str()
    return lambda: fastokens.Tokenizer.from_json_str(stored)


LIBRARIES = {
    "transformers": lambda gpt2: fl.tokenize(gpt2),
    "tokenizers": lambda gpt2: fl.tokenize(gpt2.backend_tokenizer, end=END),
    "gigatoken": lambda gpt2: fl.tokenize(gigatoken.Tokenizer(gpt2)),
    "gigatoken as transformers": lambda gpt2: fl.tokenize(gigatoken.Tokenizer(gpt2).as_hf()),
    "fastokens": lambda gpt2: fl.tokenize(as_fastokens(gpt2), end=50256),
    "tiktoken": lambda gpt2: fl.tokenize(as_tiktoken(gpt2)),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_the_same_tokens_inline_and_on_workers(gpt2, library):
    expected = [[*gpt2.encode(text), 50256] for text in TEXTS]
    tokens = fl.source([{"text": text} for text in TEXTS]).map(LIBRARIES[library](gpt2))
    pipeline = tokens.batch(4, collate=list)
    assert lists(first(pipeline)) == expected
    assert first(tokens).dtype == np.int32
    for executor in "process", "thread":
        with fl.Loader(pipeline, 2 if executor == "thread" else 1, executor=executor) as loader:
            for batch, _ in loader.iterate(pipeline.init(), steps=8):
                assert lists(batch) == expected


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_tokenizer_that_closes_its_texts_gets_no_second_end(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert lists(fl.tokenize(tokenizer)(TEXTS)) == tokenizer(TEXTS)["input_ids"]


def test_a_tokenizer_in_python_works_too():
    assert lists(fl.tokenize(transformers.ByT5Tokenizer())(["ab", ""])) == [[100, 101, 1], [1]]


def test_a_first_token_is_kept_by_every_library(gpt2):
    backend = copy.deepcopy(gpt2.backend_tokenizer)
    backend.post_processor = processors.TemplateProcessing(f"{END} $A", None, [(END, 50256)])
    others = gigatoken.Tokenizer(backend), fastokens.Tokenizer.from_json_str(backend.to_str())
    for tokenizer in backend, *others:
        assert lists(fl.tokenize(tokenizer, end=END)(["Hello"])) == [[50256, 15496, 50256]]


def test_stored_truncation_and_padding_do_not_apply(gpt2):
    backend = copy.deepcopy(gpt2.backend_tokenizer)
    backend.enable_truncation(5)
    backend.enable_padding()
    for tokenizer in backend, gigatoken.Tokenizer(backend):
        assert lists(fl.tokenize(tokenizer, end=END)(TEXTS)) == lists(fl.tokenize(gpt2)(TEXTS))
    assert backend.truncation["max_length"] == 5
    with pytest.raises(fl.PipelineError, match="no_truncation"):
        fl.tokenize(fastokens.Tokenizer.from_json_str(backend.to_str()), end=END)


def test_what_cannot_work_is_refused_with_advice(gpt2):
    with pytest.raises(fl.PipelineError, match=r"names none.*end="):
        fl.tokenize(gpt2.backend_tokenizer)
    with pytest.raises(fl.PipelineError, match="'</s>' is no token"):
        fl.tokenize(gpt2, end="</s>")
    with pytest.raises(fl.PipelineError, match="not a str"):
        fl.tokenize("gpt2")
    tokenize = fl.tokenize(as_fastokens(gpt2)(), end=END)
    with pytest.raises(fl.SampleError, match="takes a list"):
        first(fl.source(TEXTS).map(lambda text: tokenize(text)))
    pipeline = fl.source(TEXTS).map(tokenize)
    with (
        pytest.raises(fl.LoaderError, match=r"fl.tokenize\(lambda"),
        fl.Loader(pipeline, 1) as loader,
    ):
        loader.step(pipeline.init())


def test_a_record_without_text_is_named_and_can_be_skipped(gpt2):
    records = [{"body": "Hello"}, {"body": None}, {"title": "x"}, {"body": b" world"}]
    tokens = fl.source(records).map(fl.tokenize(gpt2, "body"))
    with pytest.raises(fl.SampleError, match=r"'map.tokenize.' failed on record 1.*got None"):
        first(tokens.batch(4, collate=list))
    assert lists(epoch(tokens.on_error("skip"))) == [[15496, 50256], [995, 50256]]


def test_packed_rows_are_those_of_tokens_made_beforehand(gpt2):
    texts = [f"Document {n}. " * (n % 7) for n in range(600)]
    beforehand = fl.source([[*gpt2.encode(text), 50256] for text in texts])
    found, expected = (
        take(tokens.shuffle(lanes=2).pack(32, split=True).batch(16), 3)[0]
        for tokens in (fl.source(texts).map(fl.tokenize(gpt2)), beforehand)
    )
    np.testing.assert_equal(found, expected)


def test_a_cache_is_reused_with_its_tokenizer_and_refuses_another(gpt2, smollm, tmp_path):
    def cached(tokenizer):
        tokens = fl.source(TEXTS).map(fl.tokenize(tokenizer))
        return lists(epoch(fl.cache(tokens, tmp_path / "cache", version="1", workers=1)))

    for _ in range(2):
        assert cached(gigatoken.Tokenizer(gpt2)) == lists(fl.tokenize(gpt2)(TEXTS))
    with pytest.raises(fl.PipelineError, match="does not fit"):
        cached(smollm)


def begins_with_token_0(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.mark.parametrize(
    "model",
    [
        models.WordLevel({"<s>": 0, "</s>": 1, "x": 2}, unk_token="<s>"),
        models.BPE({"<s>": 0, "</s>": 1, "x": 2}, []),
    ],
    ids=["unknown text is the first token", "unknown text is dropped"],
)
def test_the_first_token_is_not_taken_for_the_end(model):
    tokenizer = begins_with_token_0(model)
    assert lists(fl.tokenize(tokenizer, end="</s>")(["x x"])) == [[0, 2, 2, 1]]
    with pytest.raises(fl.PipelineError, match="which token ends a document"):
        fl.tokenize(tokenizer)


def test_a_tokenizer_whose_added_tokens_cannot_be_placed_is_refused():
    tokenizer = begins_with_token_0(models.WordLevel({"<s>": 0}, unk_token="<s>"))
    with pytest.raises(fl.PipelineError, match="before a text and which after"):
        fl.tokenize(tokenizer, end=0)


def test_only_a_fast_tokenizer_alone_gets_windows_of_about_a_million_tokens(gpt2):
    texts = fl.source([{"text": "word " * 1000}] * 5000)

    def tokens_in_a_window(documents):
        state = documents.pack(2048, split=True).batch(8).map(fl.causal_lm).init()
        return 1000 * dict(state.carry)["=window"][0]

    fast, slow = LIBRARIES["gigatoken"](gpt2), LIBRARIES["tokenizers"](gpt2)
    assert tokens_in_a_window(texts.map(fast)) >= 10**6
    assert tokens_in_a_window(texts.map(slow)) < 300_000
    assert tokens_in_a_window(texts.filter(bool).map(fast)) < 300_000
