import subprocess
import sys

PROGRAM = """
import functional_loader as fl

pipeline = fl.source(range(3)).batch(2, "pad")
with fl.Loader(pipeline, workers=1) as loader:
    assert type(loader.step(pipeline.init())[0]) is fl.Padded
"""


def test_a_workers_padded_batch_is_of_the_public_class():
    """In a new interpreter, since the result depends on which modules are imported."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
