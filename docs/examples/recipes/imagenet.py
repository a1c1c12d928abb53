"""The usual ImageNet recipe in JAX and in PyTorch, with MixUp, CutMix and validation.

Images stay uint8 until they reach the device. Every draw follows from the loader's state, so a
resumed run sees the same batches. A few generated files and a linear model stand in for the real
ones. ImageNet's validation images come in one folder: move them into a folder for each class first.
For a pretrained model, use the `resize` and `interpolation` that its makers give.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import torch.distributed as dist
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from PIL import Image
from torchvision.transforms import v2

import functional_loader as fl
from functional_loader.images import CenterCrop, RandAugment, RandomResizedCrop
from functional_loader.jax import Loader
from functional_loader.sources import ImageFolder
from functional_loader.torch import DataLoader

for number in range(20):
    path = Path("imagenet", "train" if number < 15 else "val", f"n{number % 5}", f"{number}.JPEG")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise((500, 375), 50).save(path)


# --- The pipelines, for both frameworks
#
# `exif=False` reads the files as torchvision does.


BATCH = 4  # Over all hosts.
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

train_files = ImageFolder("imagenet/train")
val_files = ImageFolder("imagenet/val", train_files.classes)
classes = len(train_files.classes)

train = (
    fl.source(train_files)
    .shuffle()
    .random_map(RandomResizedCrop(224, flip=True, exif=False), field="image")
    .random_map(RandAugment(num_ops=2, magnitude=9), field="image")
    .batch(BATCH, remainder="drop")
)
centre = CenterCrop(224, resize=256, exif=False)
validation = fl.source(val_files).map(centre, field="image").batch(BATCH, remainder="pad")


# --- JAX
#
# Half of the batches get MixUp and half CutMix, each image with its neighbour in the batch.


def normalise(images):
    return (images / 255 - jnp.array(MEAN)) / jnp.array(STD)


def mix(key, images, labels):
    """Returns the mixed images, and labels that are mixed in the same shares."""
    coin, blend, area, place = jax.random.split(key, 4)
    size = jnp.array(images.shape[1:3])
    centre, half = (
        jax.random.uniform(place, (2,)) * size,
        jax.random.uniform(area) ** 0.5 * size / 2,
    )
    rows, columns = (
        abs(jnp.arange(n) + 0.5 - centre[i]) < half[i] for i, n in enumerate(images.shape[1:3])
    )
    box = jnp.outer(rows, columns)[..., None]
    other = jnp.where(jax.random.bernoulli(coin), box, jax.random.beta(blend, 0.2, 0.2))
    return [
        (1 - share) * x + share * jnp.roll(x, 1, axis=0)
        for x, share in ((images, other), (jax.nn.one_hot(labels, classes), other.mean()))
    ]


def model(weights, images):
    return images.mean((1, 2)) @ weights


@jax.jit
def update(weights, batch, key):
    images, labels = mix(key, normalise(batch["image"]), batch["label"])
    labels = optax.smooth_labels(labels, 0.1)
    gradient = jax.grad(lambda w: optax.softmax_cross_entropy(model(w, images), labels).mean())
    return weights - 0.1 * gradient(weights)


@jax.jit
def count(weights, batch, valid):
    right = model(weights, normalise(batch["image"])).argmax(1) == batch["label"]
    return jnp.stack([(right & valid).sum(), valid.sum()])


sharding = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
weights = jnp.zeros((3, classes))
with Loader(train, sharding=sharding) as loader:
    for batch, state in loader.iterate(train.init(seed=0), epochs=1):
        key = jax.random.fold_in(jax.random.key(state.seed), state.epoch)
        weights = update(weights, batch, jax.random.fold_in(key, state.cursor))

with Loader(validation, sharding=sharding) as loader:
    batches = loader.iterate(validation.init(), epochs=1)
    right, seen = sum(count(weights, *batch) for batch, _ in batches)
assert seen == len(val_files)


# A label's shares are those of the pixels.
black_and_white = jnp.stack([jnp.zeros((16, 24, 3)), jnp.ones((16, 24, 3))])
for seed in range(8):
    images, labels = mix(jax.random.key(seed), black_and_white, jnp.arange(2))
    np.testing.assert_allclose(images.mean((1, 2, 3)), labels[:, 1], atol=1e-4)


# --- PyTorch
#
# torchvision mixes the batch with torch's own generator, which is seeded from the state. Under
# torchrun, call `dist.init_process_group` first and wrap the network in `DistributedDataParallel`.


rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
device = "cuda" if torch.cuda.is_available() else "cpu"

scale = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
mixers = [v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(alpha=1.0, num_classes=classes)]


def prepare(images):
    return scale(images.permute(0, 3, 1, 2))  # A view, in the channels-last format.


def mix_on_device(batch, state):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((state.seed, state.epoch, state.cursor, rank)))
        return v2.RandomChoice(mixers)(prepare(batch["image"]), batch["label"])


layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, classes)
network = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.SGD(network.parameters(), 0.1)

with DataLoader(train.shard(rank, world), seed=0, device=device) as loader:
    for batch in loader:
        images, labels = mix_on_device(batch, loader.state)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
    assert torch.equal(mix_on_device(batch, loader.state)[0], images)

network.eval()
totals = torch.zeros(2, dtype=torch.int64, device=device)
with DataLoader(validation.shard(rank, world), device=device) as loader, torch.no_grad():
    for batch, valid in loader:
        right = network(prepare(batch["image"])).argmax(1) == batch["label"]
        totals += torch.stack([(right & valid).sum(), valid.sum()])
if dist.is_initialized():
    dist.all_reduce(totals)
assert totals[1] == len(val_files)
