"""One rank of torchtitan's own trainer on the example's loader. It notes each step's tokens.

The trainer needs CUDA. So this stands in for the device's memory statistics and for the attention
kernel, and reduces gradients over Gloo. The model, FSDP, the loop and the checkpoints are
torchtitan's.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor

from tests.frameworks.corpus import EXAMPLES

LENGTH, ROWS_PER_MICROBATCH, ROWS_PER_STEP, DOCUMENTS_PER_ROW, STEPS = 32, 2, 8, 3, 6


def attention(query, key, value, edges, *_, scale=None, enable_gqa=False, **__):
    documents = torch.bucketize(torch.arange(len(query)), edges, right=True)
    mask = (documents[:, None] == documents).tril()
    heads = (tensor.transpose(0, 1).float() for tensor in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(
        *heads, mask, scale=scale, enable_gqa=enable_gqa
    )
    return attended.transpose(0, 1)


def run_on_the_cpu():
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"], lambda *_: None),
        reset_peak_memory_stats=lambda: None,
        current_device=lambda: 0,
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
        memory_stats=lambda _: {},
    )
    utils.get_local_device = lambda: torch.device("cpu")

    from torchtitan.models.common.attention import attention as kernels

    kernels._varlen_attn = attention


def tiny_recipe(example, name):
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    config = llama3_debugmodel(seq_len=LENGTH)
    config.model.layers = config.model.layers[:1]
    config.training.num_tokens_per_microbatch_per_dp_rank = ROWS_PER_MICROBATCH * LENGTH
    config.training.steps, config.training.mixed_precision_param = STEPS, "float32"
    config.training.disable_cuda_graphs = True
    config.hf_assets_path, config.dump_folder, config.debug.seed = "tokenizer", name, 0
    return example["on_raw_text"](config, {"web": 3, "books": 1}, ROWS_PER_STEP, DOCUMENTS_PER_ROW)


@torch.no_grad()
def prepare(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
    # On the CPU, torchtitan's initial weights depend on the number of ranks.
    generator = torch.Generator().manual_seed(0)
    for matrix in (weights for weights in model.parameters() if weights.ndim > 1):
        whole = 0.02 * torch.randn(matrix.shape, generator=generator)
        matrix.copy_(distribute_tensor(whole, matrix.device_mesh, matrix.placements))


if __name__ == "__main__":
    name, stop_after = sys.argv[1], int(sys.argv[2])
    run_on_the_cpu()
    example = runpy.run_path(str(EXAMPLES / "train_torchtitan.py"))
    config = tiny_recipe(example, name)
    config.checkpointer.interval = stop_after
    trainer = config.build()
    prepare(trainer.engine.model_parts[0])
    trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < stop_after

    steps, losses = [], []
    forward_backward = trainer.engine.forward_backward

    def noting(*, microbatch_groups, **options):
        microbatches = [microbatch.as_input_dict() for (microbatch,) in microbatch_groups]
        fields = {key: torch.cat([each[key] for each in microbatches]) for key in microbatches[0]}
        steps.append({key: tensor.tolist() for key, tensor in fields.items()})
        result = forward_backward(microbatch_groups=microbatch_groups, **options)
        losses.append(float(result.loss))
        return result

    trainer.engine.forward_backward = noting
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()
    Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps([steps, losses]))
