"""Hugging Face datasets and collators give what they give in torch's own loader."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import functional_loader as fl
from functional_loader.torch import DataLoader

WORDS = ["[PAD]", "[UNK]", "[MASK]", *"abcdefgh"]


@pytest.fixture(scope="module")
def tokenizer():
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )


@pytest.fixture(scope="module")
def texts(tokenizer):
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS[3:], rng.integers(6, 20))) for _ in range(14)]
    return datasets.Dataset.from_dict({**tokenizer(lines), "label": list(range(14))})


def same(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


def test_a_saved_dataset_and_a_padding_collator_in_a_worker(texts, tokenizer, tmp_path):
    texts.save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path).select([9, 2, 4, 13, 0])
    collate = transformers.DataCollatorWithPadding(tokenizer)
    with DataLoader(fl.source(dataset).batch(2, collate=collate), workers=1) as loader:
        ours = list(loader)
    same(ours, torch.utils.data.DataLoader(dataset, 2, collate_fn=collate))
    assert isinstance(ours[0], transformers.BatchEncoding)
    assert ours[0].to("cpu").labels.tolist() == [9, 2]


@pytest.mark.parametrize("form", ["torch", "numpy"])
def test_a_formatted_dataset_collates_as_in_torch(form):
    columns = {"x": np.arange(15.0).reshape(5, 3).tolist(), "y": list(range(5))}
    dataset = datasets.Dataset.from_dict(columns).with_format(form)
    ours = DataLoader(fl.source(dataset).batch(2), workers=0)
    same(ours, torch.utils.data.DataLoader(dataset, 2))


def test_a_collators_numpy_output_becomes_tensors_in_its_own_mapping(texts, tokenizer):
    as_numpy = transformers.DataCollatorWithPadding(tokenizer, return_tensors="np")
    ours = list(DataLoader(fl.source(texts).batch(4, collate=as_numpy), workers=0))
    collate = transformers.DataCollatorWithPadding(tokenizer)
    same(ours, torch.utils.data.DataLoader(texts, 4, collate_fn=collate))
    assert isinstance(ours[0], transformers.BatchEncoding)


def test_random_masking_resumes_exactly_in_a_worker(texts, tokenizer):
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)
    pipeline = fl.source(texts).batch(4, collate=collate, seed_globals=True)
    inline = DataLoader(pipeline, workers=0)
    first, second = list(inline), list(inline)
    assert not torch.equal(first[0]["labels"], second[0]["labels"])
    with DataLoader(pipeline, workers=1) as loader:
        loader.load_state_dict(pipeline.skip(pipeline.init(), 2))
        same([*loader, *loader], first[2:] + second)


def test_images_are_decoded_and_transformed_by_the_dataset():
    def flat(batch):
        return {"pixels": [torch.tensor(np.array(image)).flatten() for image in batch["image"]]}

    images = [Image.new("RGB", (2, 2), (n, 0, 9)) for n in range(5)]
    dataset = datasets.Dataset.from_dict({"image": images}).with_transform(flat)
    ours = DataLoader(fl.source(dataset).batch(2), workers=0)
    same(ours, torch.utils.data.DataLoader(dataset, 2))


def test_an_iterable_dataset_is_pointed_to_stream_which_reads_its_shards(texts):
    iterable = texts.select_columns("label").to_iterable_dataset(num_shards=3)
    with pytest.raises(fl.PipelineError, match=r"fl\.stream"):
        fl.source(iterable)
    pipeline = fl.stream(range(3), lambda index: iterable.shard(3, index)).batch(14)
    (batch,) = DataLoader(pipeline, workers=0)
    assert batch["label"].tolist() == list(range(14))
