"""A pretrained ResNet-18 on our centre crops and on torchvision's. Needs ImageNet as --images."""

from pathlib import Path

import numpy as np

MODEL = "resnet18.a1_in1k"


def run(files):
    import timm
    import torch
    from torchvision import datasets, transforms

    import functional_loader as fl
    from functional_loader.images import CenterCrop
    from functional_loader.sources import ImageFolder

    model = timm.create_model(MODEL, pretrained=True).eval()
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    folder = ImageFolder(files["images"], timm.data.ImageNetInfo().label_names())
    originals = datasets.ImageFolder(files["images"])
    assert [Path(path).name for path, _ in originals.imgs] == [
        Path(folder.record_name(record)).name for record in range(len(folder))
    ]

    @torch.no_grad()
    def predict(pixels):
        return (
            model(normalise(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)).argmax(1).numpy()
        )

    figures = {}
    for how in "bilinear", "bicubic":
        resize = transforms.Resize(256, transforms.InterpolationMode(how))
        originals.transform = transforms.Compose([resize, transforms.CenterCrop(224), np.array])
        crop = CenterCrop(224, resize=256, exif=False, interpolation=how)
        pair = fl.zip(
            {"ours": fl.source(folder).map(crop, field="image"), "theirs": fl.source(originals)}
        )
        pairs, rows = pair.batch(16), []
        for batch, _ in pairs.iterate(pairs.init(), epochs=1):
            ours, theirs = batch["ours"]["image"], batch["theirs"][0]
            levels = np.abs(ours.astype(int) - theirs).mean((1, 2, 3))
            rows.append([predict(ours), predict(theirs), levels])
        ours, theirs, levels = np.concatenate(rows, axis=1)
        figures[how] = {
            "images": len(ours),
            "same prediction": int((ours == theirs).sum()),
            "right, ours": int((ours == folder.labels).sum()),
            "right, torchvision": int((theirs == folder.labels).sum()),
            "grey levels apart, on average": levels.mean(),
            "in the worst image": levels.max(),
        }
    return figures
