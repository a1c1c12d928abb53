import numpy as np

import functional_loader as fl

ROWS, WIDTH, STEPS = 16, 1 << 18, 60


def filled(number):
    return {"x": np.full(WIDTH, number, np.int32), "name": f"r{number}"}


# Batches of 16 MB, whose every value says which record it belongs to.
ORDER = fl.source(range(ROWS * STEPS)).shuffle()
LARGE = ORDER.map(filled).batch(ROWS)


def expected_rows():
    numbers = ORDER.batch(ROWS)
    return [batch.tolist() for batch, _ in numbers.iterate(numbers.init(), steps=STEPS)]
