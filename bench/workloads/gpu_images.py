"""The images workload, 256 a batch, training a ResNet-18 in bfloat16 on a GPU."""

from functools import partial

from bench import gpu_steps
from bench.contenders import CORES, Contender, torch_loader
from bench.workloads.images import SIZE, TorchImages, cropped

BATCH = 256
UNIT = "images"
FILES = ["images"]
consume = gpu_steps.counted


def with_ours(data, **options):
    from functional_loader.sources import ImageFolder

    pipeline = cropped(ImageFolder(data["images"])).batch(BATCH, "wrap")
    return gpu_steps.resnet(gpu_steps.our_tensors(pipeline, **options))


def with_torch(data):
    loader = torch_loader(TorchImages(data["images"]), BATCH, CORES, pin_memory=True)
    return gpu_steps.resnet(loader)


def no_loading(data):
    return gpu_steps.resnet(gpu_steps.on_the_gpu((BATCH, SIZE, SIZE, 3), "uint8"))


CONTENDERS = [
    Contender("functional_loader, device", "ours", partial(with_ours, device="cuda")),
    Contender("torch, workers, pin_memory", "peer", with_torch),
    Contender("a batch that is on the GPU already", "limit", no_loading),
]
