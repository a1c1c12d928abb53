import pytest

from functional_loader.storage.globs import Glob

NAMES = ["a.csv", "data/a.csv", "data/b.txt", "data/old/a.csv", "test/a.csv"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("*.csv", ["a.csv"]),
        ("data/*", ["data/a.csv", "data/b.txt"]),
        ("*/a.csv", ["data/a.csv", "test/a.csv"]),
        ("data/**", ["data/a.csv", "data/b.txt", "data/old/a.csv"]),
        ("data/**/*.csv", ["data/a.csv", "data/old/a.csv"]),
    ],
)
def test_a_pattern_matches_whole_names_and_only_two_stars_enter_folders(pattern, matched):
    assert list(filter(Glob(pattern).matches, NAMES)) == matched
