"""One torch data set for all: Pillow, a crop and RandAugment from v2, on 8 workers, 32 a batch."""

from functools import partial

from bench.contenders import Contender, ours, torch_loader, touch
from bench.data import image_paths

WORKERS, BATCH = 8, 32
UNIT = "images"
FILES = ["images"]
SECONDS = 20  # Eight workers prefetch more than a short run takes.
consume = touch


class Recipe:
    """As torchvision's `ImageFolder`, it lists a path and a label for each record."""

    def __init__(self, folder, transforms, records=None):
        paths = list(map(str, image_paths(folder)))
        count = records or len(paths)
        # Each record has a string of its own, as it would with a file of its own.
        self.samples = [(paths[n % len(paths)].encode().decode(), n % 1000) for n in range(count)]
        steps = transforms.RandomResizedCrop(224), transforms.RandAugment()
        self.transform = transforms.Compose([*steps, transforms.PILToTensor()])

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        from PIL import Image

        path, label = self.samples[index]
        with Image.open(path) as image:
            return {"image": self.transform(image.convert("RGB")), "label": label}


def as_a_source(make, data):
    import functional_loader as fl

    return ours(fl.source(make(data)).shuffle().batch(BATCH, "wrap"), workers=WORKERS)


def with_one_import(make, data):
    from functional_loader.torch import DataLoader

    return torch_loader(make(data), BATCH, WORKERS, DataLoader)


def with_torch(make, data):
    return torch_loader(make(data), BATCH, WORKERS)


def contenders(make):
    return [
        Contender("functional_loader, a pipeline", "ours", partial(as_a_source, make)),
        Contender("functional_loader, one import", "ours", partial(with_one_import, make)),
        Contender("torch, workers", "peer", partial(with_torch, make)),
    ]


def with_v2(data):
    from torchvision.transforms import v2

    return Recipe(data["images"], v2)


CONTENDERS = contenders(with_v2)
