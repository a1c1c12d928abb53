from pathlib import Path

from tests.api.listing import lines


def test_the_public_names_and_signatures_are_the_listed_ones():
    """A release may add lines, and optional arguments to a line. It may change nothing else."""
    listed = Path(__file__).with_name("public_names.txt").read_text().splitlines()
    assert list(lines()) == listed
