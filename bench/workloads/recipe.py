"""One torch data set for both: Pillow, a crop and RandAugment, on 8 workers, 32 a batch."""

from bench.contenders import Contender, ours, torch_loader, touch
from bench.data import image_paths

WORKERS, BATCH = 8, 32
UNIT = "images"
FILES = ["images"]
consume = touch


class Recipe:
    def __init__(self, folder):
        from torchvision.transforms import v2

        self.paths = image_paths(folder)
        steps = v2.RandomResizedCrop(224), v2.RandAugment(), v2.PILToTensor()
        self.transform = v2.Compose(steps)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        with Image.open(self.paths[index]) as image:
            return {"image": self.transform(image.convert("RGB")), "label": index}


def with_ours(data):
    import functional_loader as fl

    return ours(fl.source(Recipe(data["images"])).shuffle().batch(BATCH, "wrap"), workers=WORKERS)


def with_torch(data):
    return torch_loader(Recipe(data["images"]), BATCH, WORKERS)


CONTENDERS = [
    Contender("functional_loader", "ours", with_ours),
    Contender("torch, workers", "peer", with_torch),
]
