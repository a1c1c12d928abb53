import os
import warnings

import pytest

os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _without_other_libraries_warnings():
    warnings.simplefilter("ignore")
