import numpy as np

from functional_loader.order import packing
from tests.laws import arithmetic

SIZES = np.random.default_rng(0).integers(0, [40, 9], (150, 2))
WIDTHS = np.array([100, 20])


def test_a_long_window_is_laid_out_in_runs(monkeypatch):
    monkeypatch.setattr(packing, "_RUN", 100)
    first, second = (
        arithmetic.budgeted_rows(run.tolist(), [100, 20]) for run in np.split(SIZES, [100])
    )
    assert packing.budgeted_rows(SIZES, WIDTHS) == first + [
        [100 + n for n in row] for row in second
    ]


def test_integers_fill_a_budget_exactly_and_a_tiny_measure_still_counts():
    sizes, widths = packing.in_units([[1, 1e-30], [2**39 - 1, 0]], [2**39, 3.3])
    assert sizes[:, 0].sum() == widths[0]
    assert sizes[:, 1].tolist() == [1, 0]
