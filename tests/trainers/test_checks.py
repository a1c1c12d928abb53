"""Runs that would learn the wrong thing, or nothing, are refused."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import functional_loader as fl
from functional_loader.torch import DataLoader, check_packing
from functional_loader.torch.packing import check_flash_attention
from functional_loader.transformers import Trainer
from tests.trainers import with_trl
from tests.trainers.common import PACKED, documents, records
from tests.trainers.runs import INLINE, arguments, gpt2, hugging_face

TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
ATTENTION = {"intermediate_size": 8, **TWO_HEADS}
LINEAR = {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
APART = {
    "llama": ATTENTION,
    "gemma3_text": ATTENTION,
    "mixtral": ATTENTION,
    "gpt2": {"n_head": 2},
}
LEAKING = {
    "bloom": {"n_head": 2},
    "mpt": {"n_heads": 2},
    "mamba": {},
    "qwen3_5_text": {**ATTENTION, **LINEAR, "layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {**ATTENTION, "layer_types": ["conv", "full_attention"]},
}


def tiny(family):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **{**APART, **LEAKING}[family])
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", LEAKING)
def test_a_model_in_which_documents_see_each_other_is_refused(family, dtype):
    with pytest.raises(fl.PipelineError, match="its own row"):
        check_packing(tiny(family).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", APART)
def test_a_model_that_keeps_them_apart_passes_and_is_left_as_it_was(family, dtype):
    model = tiny(family).to(dtype).train()
    model.lm_head.eval()
    before = torch.get_rng_state()
    check_packing(model)
    assert (model.training, model.lm_head.training) == (True, False)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_probe_marks_documents_as_the_given_batch_does():
    class BySegments(torch.nn.Embedding):
        def forward(self, input_ids, segment_ids, positions):
            same = segment_ids[:, :, None] == segment_ids[:, None]
            return same.tril().float() @ super().forward(input_ids)

    raw = next(iter(DataLoader(documents(19).pack(8).batch(4), workers=0)))
    check_packing(BySegments(8, 4), raw)
    with pytest.raises(fl.PipelineError, match=r"Add \.map\(fl\.causal_lm\)"):
        check_packing(gpt2(), raw)
    batch = next(iter(DataLoader(PACKED, workers=0)))
    with pytest.raises(fl.PipelineError, match="no attention_mask"):
        check_packing(gpt2(), {**batch, "attention_mask": torch.ones(4, 8)})
    check_packing(gpt2(), {**batch, "attention_mask": torch.ones(4, 1, 8, 8, dtype=torch.bool)})


def test_the_trainer_probes_before_it_trains_or_evaluates(tmp_path):
    def trainer(pipeline, **options):
        args = arguments(tmp_path, max_steps=1, save_strategy="no")
        return Trainer(tiny("bloom"), args, None, pipeline, loader_options=INLINE, **options)

    for run in (trainer(PACKED).train, lambda: trainer(PACKED).evaluate(PACKED)):
        with pytest.raises(fl.PipelineError, match=r"see each other.*check_packing=False"):
            run()
    one_in_each_row = records(0, 8).pack(4).batch(4).map(fl.causal_lm)
    assert trainer(one_in_each_row).train().global_step == 1
    assert trainer(PACKED, check_packing=False).train().global_step == 1


def test_the_trainer_refuses_raw_packed_batches(tmp_path):
    with pytest.raises(fl.PipelineError, match=r"Add \.map\(fl\.causal_lm\)"):
        hugging_face(tmp_path, records(0, 8).pack(8).batch(2))


def labelled(count, first):
    """Only the records from `first` on have a label."""
    row = {"input_ids": [1, 2], "attention_mask": [1, 1]}
    rows = [{**row, "labels": [-100, 2 if n >= first else -100]} for n in range(count)]
    return fl.source(rows).batch(1)


@pytest.mark.parametrize(("count", "batches"), [(3, 3), (1000, 32)])
def test_a_run_without_a_label_is_refused(count, batches, tmp_path):
    with pytest.raises(fl.PipelineError, match=f"first {batches} batches has a token to learn"):
        hugging_face(tmp_path, labelled(count, count), save_strategy="no")


def test_some_batches_may_have_no_label(tmp_path):
    seen, _ = hugging_face(tmp_path, labelled(3, 2), num_train_epochs=1, save_strategy="no")
    assert len(seen) == 3


def test_trls_trainers_refuse_a_run_with_nothing_to_learn(tmp_path):
    with pytest.raises(fl.PipelineError, match="token to learn"):
        with_trl.sft(tmp_path, labelled(2, 2)).train()
    pairs = with_trl.pairs(4).map(lambda b: {**b, "completion_mask": 0 * b["completion_mask"]})
    with pytest.raises(fl.PipelineError, match="token to learn"):
        with_trl.dpo(tmp_path, pairs).train()


def test_flash_attention_needs_the_edges_of_the_documents_in_a_batch_of_several_rows():
    model = SimpleNamespace(config=SimpleNamespace(_attn_implementation="flash_attention_2"))
    batch = {"input_ids": torch.zeros(2, 4), "position_ids": torch.zeros(2, 4)}
    with pytest.raises(fl.PipelineError, match="cu_seqlens=True"):
        check_flash_attention(model, batch)
    check_flash_attention(model, {**batch, "cu_seq_lens_q": torch.tensor([0, 4, 8])})


def test_flash_attention_is_checked_for_each_batch_and_not_only_by_the_probe(tmp_path):
    """The probe runs once, and may have met a batch of one row."""
    one_in_each_row = records(0, 8).pack(4).batch(4).map(fl.causal_lm)
    trainer = Trainer(gpt2(), arguments(tmp_path), None, one_in_each_row, loader_options=INLINE)
    trainer.model.config._attn_implementation_internal = "flash_attention_2"
    with pytest.raises(fl.PipelineError, match="cu_seqlens=True"):
        trainer.train()
