"""The images workload from a cache of 256-pixel images. No peer reads such a cache."""

from functools import partial

from bench.contenders import Contender, ours
from bench.workloads import images

UNIT = "images"
FILES = ["images", "shrunk"]
QUALITIES = {"raw": None, "JPEG": 90}
consume = images.consume


def build(originals, folder):
    import functional_loader as fl
    from functional_loader.images import Shrink
    from functional_loader.sources import ImageFolder

    for form, quality in QUALITIES.items():
        shrunk = fl.source(ImageFolder(originals)).map(Shrink(256, quality), field="image")
        fl.cache(shrunk, folder / form, version=form)
    return folder


def from_cache(data, form):
    from functional_loader.sources import Cache

    return ours(images.cropped(Cache(f"{data['shrunk']}/{form}")).batch(images.BATCH, "wrap"))


CONTENDERS = [
    *(Contender(f"functional_loader, {x}", "ours", partial(from_cache, form=x)) for x in QUALITIES),
    Contender("functional_loader, from the originals", "ours", images.from_folder),
]
