import transformers

from tests.trainers.common import SEED
from tests.trainers.pasted import PipelineTrainer


def train(folder, pipeline, options, checkpoint=None, callbacks=(), **settings):
    """Trains a tiny GPT-2, with dropout. Returns its batches and its weights."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model, seen = transformers.GPT2LMHeadModel(config), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs["input_ids"].tolist()), with_kwargs=True
    )
    args = transformers.TrainingArguments(
        folder,
        seed=SEED,
        report_to=[],
        disable_tqdm=True,
        save_steps=1,
        save_strategy="no" if checkpoint else "steps",
        **{"num_train_epochs": 3, "use_cpu": True, **settings},
    )
    options = {"workers": 0, **options}
    trainer = PipelineTrainer(
        model, args, pipeline=pipeline, options=options, callbacks=list(callbacks)
    )
    with trainer.loader:
        trainer.train(checkpoint and f"{folder}/checkpoint-{checkpoint}")
    return seen, model.state_dict()
