"""JPEGs through a random resized crop to 224 with antialiasing and a flip, as uint8, 64 a batch."""

import math
from functools import partial

from bench.contenders import CORES, Contender, grain_loader, ours, torch_loader, touch
from bench.data import image_paths

SIZE, BATCH = 224, 64
UNIT = "images"
FILES = ["images"]
consume = touch


def cropped(source, field="image"):
    import functional_loader as fl
    from functional_loader.images import RandomResizedCrop

    crop = RandomResizedCrop(SIZE, flip=True)
    return fl.source(source).shuffle().random_map(crop, field=field)


def from_folder(data, batch=BATCH, **options):
    from functional_loader.sources import ImageFolder

    return ours(cropped(ImageFolder(data["images"])).batch(batch, "wrap"), **options)


def without_compiled_code(data, batch=BATCH):
    from functional_loader.images import compiled

    compiled.library = lambda: None  # Only threads share this process's modules.
    return from_folder(data, batch, executor="thread")


class TorchImages:
    def __init__(self, folder):
        from torchvision.transforms import v2

        self.paths = image_paths(folder)
        self.crop = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from torchvision.io import decode_image

        return {"image": self.crop(decode_image(self.paths[index], "RGB")), "label": index}


def with_torch(data, batch=BATCH):
    return torch_loader(TorchImages(data["images"]), batch, CORES)


def opencv_crop(path, rng):
    import cv2

    return {"image": random_crop(cv2.imread(path, cv2.IMREAD_COLOR_RGB), rng), "label": 0}


def random_crop(image, rng):
    import cv2

    cv2.setNumThreads(0)
    height, width = image.shape[:2]
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = rng.integers(width - w + 1), rng.integers(height - h + 1)
            image = image[top : top + h, left : left + w]
            break
    # INTER_AREA is OpenCV's antialiasing. An enlargement needs none.
    how = cv2.INTER_AREA if max(image.shape[:2]) > SIZE else cv2.INTER_LINEAR
    image = cv2.resize(image, (SIZE, SIZE), interpolation=how)
    return cv2.flip(image, 1) if rng.random() < 0.5 else image


def with_grain(data, how, batch=BATCH):
    return grain_loader(image_paths(data["images"]), batch, how, opencv_crop)


def with_dali(data, batch=BATCH):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=batch, num_threads=CORES, device_id=None, seed=0)
    def graph():
        paths = image_paths(data["images"])
        encoded, labels = fn.readers.file(files=paths, shuffle_after_epoch=True)
        crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1], num_attempts=10)
        resized = fn.resize(crops, size=[SIZE, SIZE], antialias=True)
        return fn.flip(resized, horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    while True:
        yield pipeline.run()[0].as_array()


def with_tf_data(data, antialias, batch=BATCH):
    """TensorFlow's recipe for ImageNet, in which only the box is decoded."""
    import tensorflow as tf

    def crop(path):
        content = tf.io.read_file(path)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.io.decode_and_crop_jpeg(content, tf.concat([corner[:2], extent[:2]], 0), 3)
        resized = tf.image.resize(box, [SIZE, SIZE], antialias=antialias)
        return {"image": tf.image.random_flip_left_right(tf.cast(resized, tf.uint8)), "label": 0}

    paths = image_paths(data["images"])
    shuffled = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths), seed=0).repeat()
    return shuffled.map(crop, tf.data.AUTOTUNE).batch(batch).prefetch(tf.data.AUTOTUNE)


CONTENDERS = [
    Contender("functional_loader", "ours", from_folder),
    Contender("functional_loader, threads, not compiled", "ours", without_compiled_code),
    Contender("torch, workers", "peer", with_torch),
    Contender("Grain, processes", "peer", partial(with_grain, how="processes")),
    Contender("Grain, threads", "peer", partial(with_grain, how="threads")),
    Contender("DALI", "peer", with_dali),
    Contender("tf.data", "peer", partial(with_tf_data, antialias=True)),
    Contender(
        "tf.data (less work: no antialiasing)", "peer", partial(with_tf_data, antialias=False)
    ),
]
