import pytest

from functional_loader._media.pixels import filters_for
from functional_loader.images.geometry import Cut
from functional_loader.images.orientation import Orientation


@pytest.mark.parametrize(("side", "cropped"), [(1, 2), (2, 2), (3, 3)])
def test_a_box_is_widened_only_to_the_two_pixels_that_colour_needs(side, cropped):
    cut, upright = Cut((0, 0, side, side), (4, 4)), Orientation(False, False, False)
    crop, *_ = filters_for(cut, True, (8, 8), upright)
    assert crop == ("crop", f"{cropped}*iw/8:{cropped}*ih/8:0*iw/8:0*ih/8")
