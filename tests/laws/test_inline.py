import os

from tests.laws.suite import laws

# The session `numpy` tries more, which would make the quick tests slow.
TestInline = laws(examples=int(os.environ.get("LAW_EXAMPLES", "20")))
