"""`recipe` with torchvision's v1 transforms, and a data set of a million records."""

from bench.workloads import recipe

UNIT, FILES, SECONDS, consume = recipe.UNIT, recipe.FILES, recipe.SECONDS, recipe.consume


def with_v1(data):
    from torchvision import transforms

    return recipe.Recipe(data["images"], transforms, records=10**6)


_PIPELINE, _, _TORCH = recipe.contenders(with_v1)
CONTENDERS = [_PIPELINE, _TORCH]
