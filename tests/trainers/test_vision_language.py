"""The recipe for text with images in docs/examples/recipes/combining.py, on a small Qwen2-VL."""

import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import functional_loader as fl
from functional_loader import images, sources
from tests.docs.blocks import RECIPES
from tests.sources.writers import tar_bytes

START, IMAGE = 98, 99
PROCESSOR = transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024)


def small_model():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    text = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "rope_parameters": rope}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"initializer_range": 0.5, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config=vision | {"initializer_range": 0.5},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )
    return transformers.Qwen2VLForConditionalGeneration(config).eval()


def seen(pictures):
    return PROCESSOR(pictures, return_tensors="pt") if pictures else {}


def losses(logits, labels):
    shifted = logits[:, :-1].transpose(1, 2), labels[:, 1:]
    return torch.nn.functional.cross_entropy(*shifted, reduction="none")


@torch.no_grad()
def test_the_packed_loss_is_the_loss_one_by_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rng = small_model(), np.random.default_rng(0)
    members, alone = [], []
    for key in range(48):
        pictures = [rng.integers(0, 256, (16, 16 + 8 * n, 3), np.uint8) for n in range(key % 4)]
        tokens = rng.integers(3, START, 4 + key % 7).tolist()
        for number, picture in enumerate(pictures):
            tokens += [START, *[IMAGE] * (picture.size // 3 // 64), 5 + number]
            Image.fromarray(picture).save(file := io.BytesIO(), "png")
            members.append((f"{key}.{number}.png", file.getvalue()))
        ids, inputs = torch.tensor([tokens]), seen(pictures)
        kinds = (ids == IMAGE).int()
        rope, _ = model.model.get_rope_index(ids, kinds, inputs.get("image_grid_thw"))
        text = {"input_ids": tokens, "weight": 1 + key / 8, "rope": rope[:, 0].tolist()}
        members.append((f"{key}.json", json.dumps(text).encode()))
        logits = model(input_ids=ids, mm_token_type_ids=kinds, **inputs).logits
        alone.append(text["weight"] * losses(logits, ids).sum().item())
    (tmp_path / "conversations.tar").write_bytes(tar_bytes(members))

    sections = (RECIPES / "combining.py").read_text().split("# ---")
    recipe = {"fl": fl, "np": np, "json": json, "images": images, "sources": sources}
    recipe |= {"rank": 0, "world": 1, "first_batch": lambda p: p.step(p.init())[0]}
    exec("#" + next(code for code in sections if "def for_the_model" in code), recipe)
    pipeline = recipe["vision_language"]
    state = pipeline.init(seed=0)
    batch, _ = pipeline.step(state)
    inputs = {name: torch.as_tensor(batch[name]) for name in ("input_ids", "position_ids")}
    logits = model(**inputs, **seen(batch["images"]), use_cache=batch["use_cache"]).logits
    weights = torch.as_tensor(batch["weights"])[:, 1:]
    packed = (weights * losses(logits, torch.as_tensor(batch["labels"]))).sum().item()

    records = [placed.index for placed in pipeline.explain(state)]
    assert len(records) > 20
    assert packed == pytest.approx(sum(alone[record] for record in records), rel=1e-5)
