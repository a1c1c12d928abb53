import pytest

from tests.laws.suite import laws

pytestmark = pytest.mark.usefixtures("connected")

TestRay = laws(examples=3, executor="ray", workers=2)
