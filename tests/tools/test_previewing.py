import base64
import io
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import functional_loader as fl
from functional_loader.images import decode
from functional_loader.sources import ImageFolder
from functional_loader.tools import preview
from tests.tools.material import documents, kinds, numbers, photos

MARKUP = "<img src=x onerror=\"alert('&amp;')\"><script>"
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 10, 12, 3), np.uint8)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def every(self, tag, attribute):
        return [attributes[attribute] for name, attributes in self.tags if name == tag]

    def pictures(self):
        encoded = (
            source.removeprefix("data:image/png;base64,") for source in self.every("img", "src")
        )
        return [np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data in encoded]


@pytest.fixture
def page(tmp_path):
    return lambda pipeline, **more: Page(preview(pipeline, tmp_path / "batch.html", **more))


@pytest.mark.parametrize(
    "stored", [PIXELS, PIXELS / 255, PIXELS.transpose(0, 3, 1, 2), (PIXELS - 100.0) / 60]
)
def test_images_are_shown_whatever_their_layout_and_scale(page, stored):
    assert np.array_equal(page(fl.source(stored).batch(3)).pictures(), PIXELS)


def test_encoded_ragged_large_and_single_images(page, tmp_path):
    (picture,) = page(fl.source(ImageFolder(photos(tmp_path / "photos", 2)))).pictures()
    assert np.abs(picture - [255, 0, 0]).max() < 4
    ragged = fl.source([PIXELS[0], np.full((900, 30), 200, np.uint8)]).batch(2, collate=list)
    small, large = page(ragged).pictures()
    assert np.array_equal(small, PIXELS[0])
    assert np.array_equal(large, np.full((300, 10, 3), 200))


def test_pictures_are_labelled_and_a_substitute_is_not_taken_for_its_record(page, tmp_path):
    source = fl.source(ImageFolder(photos(tmp_path / "photos", 3, corrupt=[2])))
    shown = page(source.map(decode, field="image").on_error("replace").batch(4, "pad"))
    assert shown.every("img", "alt") == [
        "0  class0/0000.jpg",
        "1  class0/0002.jpg (replaced)",
        "2  class1/0001.jpg",
        "3  class0/0000.jpg (filler)",
    ]
    assert "label: 1" in shown.texts


def test_packed_rows_are_coloured_by_segment(page):
    pipeline = fl.source([[1] * 5, [2] * 2]).pack(10).batch(1)
    shown = page(pipeline)
    titles = ["record 0: 5 tokens", "record 1: 2 tokens", "padding: 3 tokens"]
    assert shown.every("span", "title") == titles
    widths, colours = zip(
        *(style.split(";") for style in shown.every("span", "style")), strict=True
    )
    assert [width.split()[1] for width in widths] == ["5", "2", "3"] and len(set(colours)) == 3


def test_other_fields_have_shape_dtype_and_range(page):
    values = np.array([[np.nan, 9], [9, 9], [-1.5, np.inf], [np.nan, 2]], np.float32)
    pipeline = fl.source({"x": values}).batch(2)
    texts = page(pipeline, state=pipeline.skip(pipeline.init(), 1)).texts
    at = texts.index("x")
    assert texts[at + 1 : at + 4] == ["[2, 2]", "float32", "-1.5 to 2, 1 NaN, 1 infinite"]


def test_markup_stays_text(page, tmp_path):
    class Source:
        def __len__(self):
            return 2

        def record_name(self, index):
            return MARKUP + "\udcff"

        def __getitem__(self, index):
            ids = np.ones(4, np.int32)
            return {MARKUP: MARKUP, MARKUP + "!": PIXELS[0], MARKUP + "segment_ids": ids}

    pipeline = fl.source(Source(), name=MARKUP).batch(2)
    shown = page(pipeline)
    assert "script" not in {tag for tag, _ in shown.tags} and len(shown.pictures()) == 2
    assert not any("onerror" in attributes for _, attributes in shown.tags)
    assert MARKUP in shown.texts and MARKUP + "\\udcff" in shown.texts
    with Image.open(preview(pipeline, tmp_path / "batch.png")) as image:
        assert image.format == "PNG"


@pytest.mark.parametrize("kind", kinds())
def test_any_pipeline_has_a_page(page, kind):
    assert "Rows" in page(kinds()[kind]).texts


def test_a_png_holds_the_images_and_the_segments(tmp_path):
    def colours(pipeline):
        with Image.open(preview(pipeline, tmp_path / "new" / "batch.PNG")) as image:
            return {colour for count, colour in image.getcolors(2**24) if count > 1000}

    flat = np.broadcast_to(np.uint8([[[[200, 10, 10]]], [[[10, 200, 10]]]]), (2, 16, 16, 3))
    assert colours(fl.source(flat).batch(2)) >= {(200, 10, 10), (10, 200, 10)}
    assert len(colours(documents().pack(32).batch(8))) >= 4


def test_only_a_png_needs_pillow(tmp_path, monkeypatch):
    for name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, name, None)
    pipeline = fl.source(PIXELS).batch(3)
    assert len(Page(preview(pipeline, tmp_path / "batch.html")).every("img", "src")) == 3
    with pytest.raises(ImportError, match=r"\[images\]"):
        preview(pipeline, tmp_path / "batch.png")


def test_other_formats_are_refused(tmp_path):
    with pytest.raises(fl.PipelineError, match=r"\.html and \.png"):
        preview(numbers(), tmp_path / "batch.pdf")


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_clip_is_a_strip_of_frames_from_its_first_to_its_last(page, axes):
    clip = np.random.default_rng(0).integers(0, 256, (11, 10, 12, 3), np.uint8)
    (strip,) = page(fl.source([clip.transpose(axes)]).batch(1)).pictures()
    assert np.array_equal(strip, np.hstack(clip[::2]))


def test_a_sound_is_a_spectrogram_and_an_embedding_is_not(page, tmp_path):
    high, low = (np.sin(np.arange(8000) * np.pi * share) for share in (3 / 4, 1 / 4))
    sounds = fl.source([np.concatenate([high, low]), low]).batch(2, collate=list)
    both, short = (picture.sum(axis=2) for picture in page(sounds).pictures())
    assert both[:, [10, -10]].argmax(axis=0).tolist() == [32, 96]
    assert short[:, 10].argmax() == 96 and not short[:, -10].any()
    assert preview(sounds, tmp_path / "sounds.png").stat().st_size
    assert not page(fl.source(np.ones((2, 4096), np.float32)).batch(2)).pictures()


def with_masks(*counts):
    """Samples as a detector takes them: an image, and a mask for each of its objects."""
    masks = np.random.default_rng(0).integers(0, 2, (len(counts), 2, 10, 12), np.uint8)
    return fl.source([(PIXELS[n], {"masks": masks[n, :count]}) for n, count in enumerate(counts)])


def joined_masks(samples):
    return np.concatenate([target["masks"] for _, target in samples])


@pytest.mark.parametrize(
    ("counts", "collate", "records"),
    [
        ((2, 2), lambda samples: tuple(zip(*samples, strict=True)), [0, 1, 0, 0, 1, 1]),
        ((2, 0), joined_masks, [0, 0]),
        ((2, 0, 1), joined_masks, [0, 0, 2]),
        ((2, 2), lambda samples: 1 - samples[0][1]["masks"], []),
        ((2, 2), lambda samples: [np.stack([i for i, _ in samples]), np.arange(2)], [0, 1]),
    ],
)
def test_what_a_collator_did_not_stack_is_captioned_with_its_own_record(
    page, counts, collate, records
):
    shown = page(with_masks(*counts).batch(len(counts), collate=collate))
    assert shown.every("img", "alt") == [f"{row}  record {row}" for row in records]


def test_a_mask_with_a_few_classes_is_stretched(page):
    mask = np.arange(64, dtype=np.uint8).reshape(1, 8, 8) % 3
    assert np.unique(page(fl.source(mask).batch(1)).pictures()).tolist() == [0, 128, 255]


def test_lists_are_not_taken_for_microbatches_or_for_columns(page):
    def collate(samples):
        return {"names": [["ant", "bee"]] * 4, "pair": np.zeros(2)}

    divided = fl.source(range(4)).batch(4, microbatches=2).map(collate)
    assert page(divided).texts.count("['ant', 'bee']") == 4
    listed = fl.source([(1, 2), (3, 4)]).batch(2, collate=lambda samples: ["ant", "bee"])
    texts = page(listed).texts
    assert texts[texts.index("batch") + 1] == "[2]"


def test_a_picture_of_a_row_that_is_not_shown_is_left_out(page):
    pictures = [np.full((8, 8, 3), number, np.uint8) for number in range(70)]
    shown = page(fl.source(pictures).batch(70, collate=lambda samples: samples[-1]))
    assert not shown.pictures()


def test_a_list_with_an_array_for_each_field_is_shown_by_fields(page):
    pairs = fl.source([(PIXELS[row], row) for row in range(3)])
    shown = page(
        pairs.batch(3, collate=lambda rows: [np.array(each) for each in zip(*rows, strict=True)])
    )
    assert np.array_equal(shown.pictures(), PIXELS)
