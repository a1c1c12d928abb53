"""Small containers and other systems. Each limit is set in a trainer of the test's own."""

import shutil
import subprocess

import pytest

from tests.runtime.support import output_of
from tests.runtime.systems import LIKE_CONDA, LIKE_MACOS, LIKE_WINDOWS

LARGE = """
    pipeline = fl.source(range(8)).map(lambda n: np.full(20 << 20, n, np.uint8)).batch(4)
    with fl.Loader(pipeline, 1, prefetch=0) as loader:
        kept = [batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
        print(np.concatenate([batch[:, -1] for batch in kept]), loader.stats()["restarts"])
        files = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        print("/dev/shm" in Path("/proc/self/maps").read_text() + str(files))
"""


@pytest.mark.parametrize("options", ["size=64m", "ro"])
def test_dev_shm_is_never_used(options, tmp_path):
    """Where no private mount can be had, the maps and descriptors show it all the same."""
    mount = f'mount -t tmpfs -o {options} none /dev/shm && exec "$@"'
    before = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*before, "true"], capture_output=True).returncode
    ):
        before = []
    assert output_of(tmp_path, LARGE, before) == "[0 1 2 3 4 5 6 7] 0\nFalse"


KEEPS_ALL = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    pipeline = fl.source(range(5000)).map(image).batch(1)
    with fl.Loader(pipeline, 2) as loader:
        kept = [batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
        print(len(os.listdir("/proc/self/fd")) < 20)
    print(len(kept), all((batch == n).all() for n, batch in enumerate(kept)))
"""


@pytest.mark.parametrize("system", ["", LIKE_MACOS], ids=["Linux", "like macOS"])
def test_256_descriptors_do_for_5000_kept_batches(system, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(system)
    assert output_of(tmp_path, KEEPS_ALL) == "True\n5000 True"


def test_a_limit_on_file_size_does_not_limit_how_many_batches_are_kept(tmp_path):
    limit = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))"
    code = limit + KEEPS_ALL.replace("pipeline, 2", "pipeline, 2, prefetch=4")
    assert output_of(tmp_path, code.replace("    import resource\n", "")) == "True\n5000 True"


def test_each_descriptor_that_cannot_be_had_is_an_error_naming_the_limit(tmp_path):
    code = """
    import resource
    pipeline = fl.source(range(8)).map(image).batch(4)
    fl.Loader(pipeline, 1).close()
    before, hard = len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for spare in range(-1, 40):
        resource.setrlimit(resource.RLIMIT_NOFILE, (before + spare, hard))
        try:
            with fl.Loader(pipeline, 2) as loader:
                print(spare > 3, loader.step(pipeline.init())[0][:, 0, 0])
            break
        except fl.WorkerError as error:
            assert "ulimit -n" in str(error), error
    print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert output_of(tmp_path, code) == "True [0 1 2 3]\n0"


@pytest.mark.parametrize("system", ["", LIKE_MACOS], ids=["Linux", "like macOS"])
def test_a_buffer_that_cannot_be_had_is_an_error_naming_the_limit(system, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(system)
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
    pipeline = fl.source([10, 1 << 20, 10]).map(np.ones).batch(1)
    with fl.Loader(pipeline, 1) as loader:
        for n in range(3):
            try:
                print(loader.step(pipeline.skip(pipeline.init(), n))[0].sum())
            except fl.WorkerError as error:
                print("ulimit -f" in str(error), loader.stats()["restarts"])
    """
    assert output_of(tmp_path, code).splitlines() == ["10.0", "True 0", "10.0"]


def test_a_full_temporary_folder_is_an_error_and_not_a_bus_error(tmp_path):
    """Where no private mount can be had, the system's answer is put in place of the write."""
    mount = 'mount -t tmpfs -o size=8m none "$TMPDIR" && exec "$@"'
    before, system = ["unshare", "-rm", "sh", "-c", mount, "sh"], LIKE_MACOS
    (folder := tmp_path / "small").mkdir()
    probe = ["env", f"TMPDIR={folder}", *before, "true"]
    if subprocess.run(probe, capture_output=True).returncode:
        before = []
        system += "def full(file, data, offset, write=os.pwrite):\n"
        system += "    if offset > 8 << 20: raise OSError(28, 'No space left on device')\n"
        system += "    return write(file, data, offset)\nos.pwrite = full\n"
    (tmp_path / "sitecustomize.py").write_text(system)
    code = """
    pipeline = fl.source([4 << 20]).map(np.ones).batch(1)
    with fl.Loader(pipeline, 1) as loader:
        try:
            loader.step(pipeline.init())
        except fl.WorkerError as error:
            print("TMPDIR" in str(error), loader.stats()["restarts"])
    """
    assert output_of(tmp_path, code, before, TMPDIR=str(folder)) == "True 0"


def test_buffers_stay_off_the_disk_where_only_the_c_library_has_memfd(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_CONDA)
    code = """
    pipeline = fl.source(range(8)).map(lambda n: np.full(1 << 20, n)).batch(4)
    with fl.Loader(pipeline, 1) as loader:
        batch, _ = loader.step(pipeline.init())
        print(hasattr(os, "memfd_create"), "memfd:" in Path("/proc/self/maps").read_text())
    """
    assert output_of(tmp_path, code) == "False True"


def test_without_memfd_buffers_are_unlinked_files(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_MACOS)
    (folder := tmp_path / "tmp").mkdir()
    code = """
    import logging
    logging.disable()
    table = np.arange(100_000)

    def work(n):
        if n == 30 and first_time(Path("died")):
            die("SIGKILL")
        return table[n : n + 1000 * (n % 7 + 1)]

    pipeline = fl.source(range(80)).filter(lambda n: n % 5 != 1, window=8).map(work).batch(1)
    with fl.Loader(pipeline, 2, memory_limit=1 << 20) as loader:
        found = [batch.tobytes() for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
        maps = Path("/proc/self/maps").read_text()
        print("memfd:" in maps, os.environ["TMPDIR"] in maps, os.listdir(os.environ["TMPDIR"]))
        print(loader.stats()["restarts"])
    print(found == [batch.tobytes() for batch, _ in pipeline.iterate(pipeline.init(), epochs=1)])
    """
    assert output_of(tmp_path, code, TMPDIR=str(folder)) == "False True []\n1\nTrue"


def test_where_descriptors_cannot_be_passed_the_default_is_threads(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_WINDOWS)
    code = """
    import functional_loader.sources
    pipeline = fl.source(list(range(8))).map(lambda n: -n).batch(4)
    with fl.Preemption(), fl.Loader(pipeline) as loader:
        print(loader.step(pipeline.init())[0], "thread" in repr(loader))
    try:
        fl.Loader(pipeline, executor="process")
    except fl.PipelineError as error:
        print('executor="thread"' in str(error))
    """
    assert output_of(tmp_path, code) == "[ 0 -1 -2 -3] True\nTrue"


def test_threads_need_no_module_that_windows_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LIKE_WINDOWS)
    code = """
    import logging
    logging.disable()
    stream = fl.stream(range(2), lambda part: range(8 * part, 8 * part + 8), window=4)
    pipeline = stream.filter(lambda n: n % 2).map(lambda n: n if n < 9 else time.sleep(600))
    pipeline = pipeline.batch(4)
    with fl.Loader(pipeline, 2, "thread", timeout=1, memory_limit=1 << 20) as loader:
        batch, state = loader.step(pipeline.init())
        try:
            loader.step(state)
        except fl.WorkerError as error:
            print(batch, "no progress" in str(error), loader.stats()["steps"])
    try:
        import functional_loader.runtime.process.pool
    except ImportError as error:
        print(error.name in ("fcntl", "resource"))
    """
    assert output_of(tmp_path, code) == "[1 3 5 7] True 1\nTrue"


def test_a_trainer_with_closed_standard_streams_gets_the_right_bytes(tmp_path):
    code = """
    for stream in range(3):
        os.close(stream)
    pipeline = fl.source(range(40)).map(lambda n: os.write(1, b"noise") and image(n)).batch(4)
    with fl.Loader(pipeline, 1) as loader:
        kept = [batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
    Path("right").write_text(str(all((row == n).all() for n, row in enumerate(np.vstack(kept)))))
    """
    output_of(tmp_path, code)
    assert (tmp_path / "right").read_text() == "True"
