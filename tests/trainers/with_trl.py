import tokenizers
import transformers
import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

import functional_loader as fl
from functional_loader.trl import DPOTrainer, SFTTrainer
from tests.trainers.runs import INLINE, arguments, gpt2

PAIRS = [
    {"prompt_ids": [n, 1], "chosen_ids": [2] * (1 + n % 3), "rejected_ids": [3, n]}
    for n in range(7)
]
COLLATOR = DataCollatorForPreference(pad_token_id=63)


def pairs(count):
    return fl.source(PAIRS[:count]).shuffle().batch(4, collate=COLLATOR)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", bos_token="0", pad_token="63"
    )


def sft(folder, pipeline, **settings):
    args = arguments(folder, trl.SFTConfig, **settings)
    given = {"train_dataset": pipeline, "eval_dataset": pipeline, "processing_class": tokenizer()}
    return SFTTrainer(gpt2(), args, **given, loader_options=INLINE)


def dpo(folder, pipeline, **settings):
    args = arguments(folder, trl.DPOConfig, **settings)
    given = {"train_dataset": pipeline, "eval_dataset": pipeline, "processing_class": tokenizer()}
    return DPOTrainer(gpt2(), gpt2(), args, **given, loader_options=INLINE)
