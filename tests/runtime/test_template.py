"""Workers share one import of each library, and nothing that a fork would spoil."""

import importlib
import os
import sys

import numpy as np
import pytest

import functional_loader as fl
from tests.runtime.accidents import Journal, until
from tests.runtime.support import images, is_gone, output_of, rows, templates, workers
from tests.runtime.systems import LIKE_MACOS

TELLS = """
import os
IMPORTED_BY = os.getpid()
def is_shared(_=None): return IMPORTED_BY == os.getppid()
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module: an installed one, unless its name is "mine"."""
    names = []

    def make(name, text=""):
        (folder := tmp_path / ("" if name == "mine" else "site-packages")).mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(TELLS + text)
        monkeypatch.syspath_prepend(folder)
        names.append(name)
        return importlib.import_module(name)

    yield make
    for name in names:
        del sys.modules[name]


def in_a_worker(fn, **options):
    pipeline = fl.source([0]).map(fn)
    with fl.Loader(pipeline, 1, **options) as loader:
        return loader.step(pipeline.init())[0]


def test_the_libraries_that_a_pipeline_needs_are_shared_and_no_others(module):
    for name in "named", "through_mine", "when_called", "unused":
        library = module(name)
    mine, named = module("mine", "import through_mine"), sys.modules["named"].is_shared

    def look(_):
        import when_called

        shared = named(), mine.through_mine.is_shared(), when_called.is_shared()
        return shared, mine.is_shared(), "unused" in sys.modules

    assert library.__name__ == "unused"
    assert in_a_worker(look) == ((True, True, True), False, False)


UNSHAREABLE = {
    "a thread": "import _thread, time; _thread.start_new_thread(time.sleep, (1,))",
    "an open file": "import sys\nif 'pytest' not in sys.modules: file = open(__file__)",
    "a generator": "import numpy; rng = numpy.random.default_rng()",
}


@pytest.mark.parametrize("has", UNSHAREABLE)
def test_a_library_that_a_fork_would_spoil_is_imported_by_each_worker(module, has):
    before, odd, after = module("lib_a"), module("lib_b", UNSHAREABLE[has]), module("lib_c")
    found = in_a_worker(lambda _: [each.is_shared() for each in (before, odd, after)])
    assert found == [True, False, True]


def test_a_worker_imports_nothing_for_its_first_batch():
    def note_modules(_):
        sys.modules_at_start = set(sys.modules)

    late = in_a_worker(
        lambda _: " ".join(sys.modules.keys() - sys.modules_at_start), worker_init=note_modules
    )
    assert late == ""


def test_the_template_has_one_thread_even_where_numpy_is_given_more():
    pipeline = images()
    with fl.Loader(pipeline, 1, worker_env={"OPENBLAS_NUM_THREADS": "2"}) as loader:
        assert rows(loader, pipeline) == list(range(40))
        assert templates()[0].num_threads() == 1


def test_each_worker_draws_its_own_numbers_from_the_global_generators(module, tmp_path):
    library, drawn = module("lib_a", "import numpy.random, random"), Journal(tmp_path / "drawn")

    def draw(_):
        drawn.note(np.random.randint(2**62))
        drawn.note(library.random.randrange(2**62))

    with fl.Loader(images(), 2, worker_init=draw):
        until(lambda: len(drawn.read()) == 4)
    assert len(set(drawn.read())) == 4


def test_a_library_that_crashes_the_template_is_named(module):
    crash = (
        f"if os.getpid() != {os.getpid()}: from tests.runtime.accidents import *; die('SIGSEGV')"
    )
    with pytest.raises(fl.WorkerError, match=r"(?s)cannot start.*SIGSEGV.*lib_a\.py"):
        in_a_worker(module("lib_a", crash).is_shared)


def test_workers_outlive_their_template_and_the_next_death_brings_another():
    pipeline = images()
    with fl.Loader(pipeline, 1) as loader:
        rows(loader, pipeline)
        [template], [worker] = templates(), workers()
        template.kill()
        until(lambda: is_gone(template))
        assert (rows(loader, pipeline), loader.stats()["restarts"]) == (list(range(40)), 0)
        worker.kill()
        assert (rows(loader, pipeline), loader.stats()["restarts"]) == (list(range(40)), 1)


def test_a_fork_that_is_refused_is_an_error_naming_the_limit(tmp_path):
    refuse = "import os\ndef fork(): raise OSError(11, 'Try again')\nos.fork = fork"
    (tmp_path / "sitecustomize.py").write_text(refuse)
    with pytest.raises(fl.WorkerError, match="ulimit -u"):
        in_a_worker(abs, worker_env={"PYTHONPATH": str(tmp_path)})


def test_where_threads_cannot_be_counted_no_library_is_shared(tmp_path):
    no_proc = "os.path.isdir = lambda path, real=os.path.isdir: real(path) and path[:6] != '/proc/'"
    (tmp_path / "sitecustomize.py").write_text(f"{LIKE_MACOS}\n{no_proc}")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "lib_a.py").write_text(TELLS)
    code = """
    sys.path.append("site-packages")
    import lib_a
    pipeline = fl.source([0]).map(lib_a.is_shared)
    print(fl.Loader(pipeline, 1).step(pipeline.init())[0])
    """
    assert output_of(tmp_path, code) == "False"


def test_an_object_that_only_claims_to_be_a_module_is_passed_over(monkeypatch):
    class Library:  # As cffi's, which cryptography puts in sys.modules.
        __slots__ = ()
        __class__ = type(sys)

    monkeypatch.setitem(sys.modules, "claimed", Library())
    pipeline = fl.source(range(2)).batch(2)
    with fl.Loader(pipeline, workers=1) as loader:
        assert loader.step(pipeline.init())[0].tolist() == [0, 1]
