"""The spreading of new records over the rest of an epoch."""

import numpy as np

from functional_loader.order.growth import Spread, unspread


def test_the_places_of_items_are_the_reverse_of_the_items_at_places():
    spreads = [Spread(3, 10, 14), Spread(5, 14, 21)]
    places = items = np.arange(21)
    for spread in spreads:
        places = spread.places_of(places)
    assert unspread(places, spreads).tolist() == items.tolist()
    assert places[:3].tolist() == [0, 1, 2] and sorted(places) == items.tolist()
