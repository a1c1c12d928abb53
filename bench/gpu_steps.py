"""Training steps on a GPU. Each takes a stream of batches, and stays one step ahead of the card."""

import itertools

import numpy as np

_SIDE, _PRODUCTS = 4096, 40


def our_tensors(pipeline, **options):
    from functional_loader.torch import DataLoader

    with DataLoader(pipeline, steps_per_epoch=10**9, **options) as loader:
        yield from loader


def on_the_gpu(shape, dtype):
    import torch

    return itertools.repeat(torch.from_numpy(np.ones(shape, dtype)).cuda())


def with_torch(step, batches):
    import torch

    previous = torch.cuda.current_stream().record_event()
    for batch in batches:
        images = torch.as_tensor(batch["image"] if isinstance(batch, dict) else batch)
        step(images.to("cuda", non_blocking=True))
        previous.synchronize()
        previous = torch.cuda.current_stream().record_event()
        yield len(images)


def resnet(batches):
    import torch
    from torchvision.models import resnet18

    torch.backends.cudnn.benchmark = True
    model = resnet18().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(images):
        images = images.permute(0, 3, 1, 2) if images.shape[3] == 3 else images
        images = images.to(torch.bfloat16, memory_format=torch.channels_last) / 255
        labels = torch.zeros(len(images), dtype=torch.int64, device="cuda")
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return with_torch(step, batches)


def torch_products(batches):
    import torch

    matrix = torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device="cuda") / _SIDE**0.5

    def step(images):
        product = matrix * images.mean()
        for _ in range(_PRODUCTS):
            product = product @ matrix

    return with_torch(step, batches)


def jax_products(batches):
    import jax

    @jax.jit
    def step(matrix, images):
        product = matrix * images.mean().astype(matrix.dtype)
        for _ in range(_PRODUCTS):
            product = product @ matrix
        return product.sum()

    matrix = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE), "bfloat16") / _SIDE**0.5
    previous = None
    for batch in batches:
        result = step(matrix, batch)
        jax.block_until_ready(previous)
        previous = result
        yield len(batch)


def counted(samples):
    return samples, samples
