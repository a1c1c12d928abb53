"""The glue that the manual of 0.1.0 had users paste. It must keep working as it is."""

import lightning as L
import transformers

from functional_loader.torch import DataLoader


class Data(L.LightningDataModule):
    def __init__(self, pipeline, **options):
        super().__init__()
        self.pipeline, self.options = pipeline, options

    def setup(self, stage):
        shard = self.pipeline.shard(self.trainer.global_rank, self.trainer.world_size)
        self.loader = DataLoader(shard, **self.options)

    def train_dataloader(self):
        loop = self.trainer.fit_loop
        if loop.epoch_progress.current.started == loop.epoch_progress.current.processed:
            loop.epoch_loop.batch_progress.reset_on_run()  # Between epochs.
        return self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)

    def teardown(self, stage):
        self.loader.close()


class PipelineTrainer(transformers.Trainer):
    def __init__(self, *args, pipeline, options=None, **kwargs):
        super().__init__(*args, **kwargs)
        shard = pipeline.shard(self.args.process_index, self.args.world_size)
        self.loader = DataLoader(shard, seed=self.args.seed, **(options or {}))

    def get_train_dataloader(self):
        return self.loader


class SaveLoader(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        state.stateful_callbacks["loader"] = train_dataloader.state_dict()

    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        if "loader" in state.stateful_callbacks:
            train_dataloader.load_state_dict(state.stateful_callbacks["loader"])


def prepare_loader(accelerator, pipeline, **options):
    shard = pipeline.shard(accelerator.process_index, accelerator.num_processes)
    loader = DataLoader(shard, device=accelerator.device, **options)
    accelerator.register_for_checkpointing(loader)
    return loader
