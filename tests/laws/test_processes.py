import pytest

from tests.laws.suite import laws

pytestmark = pytest.mark.slow
TestProcesses = laws(examples=10, workers=2, executor="process")
