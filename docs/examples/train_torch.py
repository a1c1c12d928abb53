"""Trains a small network on scikit-learn's digits. Stop it with Ctrl-C, and run it again to go on.

python train_torch.py [--epochs 10] [--checkpoint digits.pt]
"""

import argparse
import signal
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import functional_loader as fl
from functional_loader.torch import DataLoader


def add_noise(image, rng):
    return image + rng.normal(0, 0.1, image.shape).astype(np.float32)


def main(epochs, checkpoint):
    images, labels = load_digits(return_X_y=True)
    digits = fl.source({"image": images.astype(np.float32) / 16, "label": labels})
    train, test = digits.split([0.8, 0.2])
    train = train.shuffle().random_map(add_noise, field="image").batch(32, remainder="drop")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(train, seed=0, workers=2, device=device)
    test_loader = DataLoader(test.batch(128), device=device)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        print(f"resuming from {loader.state}")

    def save():
        draft = checkpoint.with_suffix(".draft")
        torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(checkpoint)

    with loader, test_loader, fl.Preemption([signal.SIGINT, signal.SIGTERM]) as stop:
        for epoch in range(loader.epoch, epochs):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
                optimizer.step()
                if stop.requested:
                    save()
                    print(f"stopped at {loader.state}")
                    return
            save()
            print(f"epoch {epoch}: accuracy {accuracy(model, test_loader):.1%}", flush=True)


@torch.no_grad()
def accuracy(model, loader):
    right = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in loader)
    return int(right) / len(loader.dataset)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, default="digits.pt")
    main(**vars(parser.parse_args()))
