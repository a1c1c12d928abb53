"""No printed pipeline, preview or error shows a password, a signature or a token."""

from dataclasses import dataclass
from functools import partial

import pytest

import functional_loader as fl
from functional_loader._util.display import brief
from functional_loader.errors import without_secrets
from functional_loader.tools import preview

URL = "https://me:SECRET@example.com/" + "long/" * 3 + "a.txt?sv=1&sig=SECRET"


def fetch(sample, token=None, size=None):
    return sample


@dataclass
class Client:
    token: str
    size: int = 1

    def __call__(self, sample):
        return sample


class Talkative:
    def __repr__(self):
        return "Talkative(key='SECRET')"

    def __call__(self, sample):
        return sample


PIPELINES = [
    fl.stream([URL], lambda url: [1]),
    fl.stream([("bucket", "SECRET"), {"token": "SECRET"}], lambda part: [1]),
    fl.source([URL]),
    fl.source({"url": [URL]}),
    fl.source([1]).map(partial(fetch, token="SECRET")),
    fl.source([1]).map(partial(fetch, token={"Authorization": b"SECRET"})),
    fl.source([1]).map(Client("SECRET")),
    fl.source([1]).filter(Talkative()),
]


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_pipeline_shows_no_secret(pipeline, tmp_path):
    batches = fl.concat([pipeline]).batch(1)
    page = preview(batches, tmp_path / "a.html").read_text()
    assert "SECRET" not in str(batches) + batches._repr_html_() + page


def test_numbers_and_the_place_of_a_url_are_still_shown():
    pipeline = PIPELINES[0].map(partial(fetch, token="x", size=3)).map(Client("x", 4))
    assert str(pipeline).splitlines() == [
        "stream(['https://example.com/long/long/long/a.txt'], <lambda>)",
        "  .map(partial(fetch, token=..., size=3))",
        "  .map(Client(..., size=4))",
    ]


def test_an_error_of_user_code_is_quoted_without_secrets():
    def failing(url):
        raise ValueError(f"403 for {url}, or with url: /a.txt?{url[-10:]} (again)")

    pipeline = fl.source([URL]).map(failing)
    with pytest.raises(fl.SampleError, match=r"403 for https://example\.com/long") as caught:
        pipeline.step(pipeline.init())
    assert "SECRET" not in f"{caught.value} {caught.value!r}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'https://token@host/a' failed", "'https://host/a' failed"),
        ("https://me:a/b@host/a", "https://host/a"),
        ("not 'https://me:shortened", "not 'https://"),
        ("s3://bucket/a?X-Amz-Signature=1&b=2 failed", "s3://bucket/a failed"),
        *((text, text) for text in ("http://host:80/a@b", "http://[::1]:80.", "s3://b/a?.tar")),
    ],
)
def test_only_logins_and_queries_are_cut_from_text(text, expected):
    assert without_secrets(text) == expected


@pytest.mark.parametrize(("parts", "more"), [(6, []), (7, ["and 1 more"])])
def test_the_parts_of_a_wide_mix_are_counted_and_not_shown(parts, more):
    lines = repr(fl.concat([fl.source([1])] * parts)).splitlines()
    assert [line.strip() for line in lines if "more" in line] == more


def test_a_partial_shows_its_function_within_a_few_others():
    shown = brief(partial(partial(map, partial(map, partial(map, fetch))), []))
    assert "fetch" in shown
