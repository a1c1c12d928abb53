"""Generated images, and Pillow's plain reading of them to compare with."""

import io

import numpy as np
from hypothesis import HealthCheck, settings
from PIL import Image, ImageOps

# The fixtures choose a backend, which all the examples of a test may share.
examples = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def photo(width=96, height=72):
    """Gradients under heavy noise: a shift of one pixel moves it by many grey levels."""
    y, x = np.mgrid[:height, :width]
    ramps = np.stack([x / width, y / height, (x + y) % 7 / 7], axis=-1) * 127
    noise = np.random.default_rng(0).integers(0, 128, (height, width, 3))
    return Image.fromarray((ramps + noise).astype(np.uint8))


def encode(image, format="JPEG", orientation=None, **options):
    if orientation is not None:
        exif = Image.Exif()
        exif[0x010F] = "A camera"
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def with_segment(jpeg, marker, body):
    return jpeg[:2] + marker + (len(body) + 2).to_bytes(2) + body + jpeg[2:]


def by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def assert_within_a_level(pixels, expected):
    expected = np.asarray(expected)
    assert (pixels.dtype, pixels.shape) == (np.uint8, expected.shape)
    difference = np.abs(pixels.astype(int) - expected)
    assert difference.mean() <= 1
    assert difference.max() <= 3  # An average would hide one wrong row at an edge.


JPEGS = {
    "4:4:4": encode(photo(), subsampling=0),
    "4:2:2": encode(photo(), subsampling=1),
    "4:2:0": encode(photo(), subsampling=2),
    "odd size": encode(photo(83, 101), subsampling=2),
    "progressive": encode(photo(), progressive=True),
    "restart markers": encode(photo(), restart_marker_blocks=3),
    "progressive restarts": encode(photo(), progressive=True, restart_marker_blocks=3),
    "grey": encode(photo().convert("L")),
    "cmyk": encode(photo().convert("CMYK")),
    "rgb": encode(photo(), keep_rgb=True),
    "thumbnail": with_segment(encode(photo()), b"\xff\xe0", b"JFXX\0\x10" + encode(photo(8, 8))),
}
OTHERS = {
    "png": encode(photo(), "PNG"),
    "png grey": encode(photo().convert("L"), "PNG"),
    "png grey alpha": encode(photo().convert("LA"), "PNG"),
    "png alpha": encode(Image.merge("RGBA", (*photo().split(), photo().convert("L"))), "PNG"),
    "png palette": encode(photo().quantize(16), "PNG"),
    "png one bit": encode(photo().convert("1"), "PNG"),
    "gif": encode(photo().quantize(16), "GIF"),
    "bmp": encode(photo(), "BMP"),
    "ppm": encode(photo(), "PPM"),
    "tiff": encode(photo(), "TIFF"),
}
FILES = JPEGS | OTHERS
