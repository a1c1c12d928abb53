import accelerate
import torch

from tests.trainers.common import SEED
from tests.trainers.pasted import prepare_loader


def train(folder, pipeline, options, checkpoint=None, skip=0, cpu=True):
    """Trains for three epochs, with dropout. Returns the batches and the weights."""
    torch.manual_seed(0)
    accelerator, seen = accelerate.Accelerator(cpu=cpu), []
    model = torch.nn.Sequential(torch.nn.Embedding(64, 4), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = prepare_loader(accelerator, pipeline, seed=SEED, **{"workers": 0, **options})
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with loader:
        if checkpoint:
            accelerator.load_state(f"{folder}/{checkpoint}")
        for _ in range(loader.epoch, 3):
            for batch in accelerator.skip_first_batches(loader, skip) if skip else loader:
                optimizer.zero_grad()
                accelerator.backward(model(batch["input_ids"]).square().mean())
                optimizer.step()
                seen.append(batch["input_ids"].tolist())
                if not checkpoint:
                    accelerator.save_state(f"{folder}/{len(seen)}")
            skip = 0
    accelerator.wait_for_everyone()
    return seen, accelerator.unwrap_model(model).state_dict()
