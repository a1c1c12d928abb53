"""A running loader never changes its code, whatever is done to the files."""

import pytest

from tests.runtime.support import output_of

START = """
    import logging, psutil
    logging.disable()

    def write(name, version):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"def work(n): return {version}")

    def versions(loader):
        found = {int(n) for batch, _ in loader.iterate(pipeline.init(), epochs=1) for n in batch}
        print(*found, bool(loader.stats()["restarts"]))

    def kill(template=False):
        [first] = psutil.Process().children()
        for process in [*first.children(), *[first] * template]:
            process.kill()
"""


@pytest.mark.parametrize(
    "edit", ["write('mine.py', 22)", "write('mine.py', '(')", "os.remove('mine.py')"]
)
def test_a_replacement_runs_the_code_that_the_loader_started_with(edit, tmp_path):
    code = f"""{START}
    write("mine.py", 1)
    import mine
    pipeline = fl.source(range(8)).map(mine.work).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        {edit}
        versions(loader)
        for template in False, True:
            kill(template)
            versions(loader)
    """
    assert output_of(tmp_path, code).splitlines() == ["1 False", "1 True", "1 True"]


def test_a_module_that_only_a_transform_imports_is_held_too(tmp_path):
    code = f"""{START}
    write("lazy.py", 1)
    pipeline = fl.source(range(8)).map(lambda n: __import__("lazy").work(n)).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        write("lazy.py", 22)
        versions(loader)
    with fl.Loader(pipeline, 1) as loader:
        versions(loader)
    """
    assert output_of(tmp_path, code).splitlines() == ["1 False", "22 False"]


def test_a_restart_after_ctrl_c_keeps_the_files_and_the_functions(tmp_path):
    code = f"""{START}
    from functional_loader.runtime.scheduler import Scheduler
    write("mine.py", 1)
    import mine

    def more(): return 0
    def interrupt(*_, **__): raise KeyboardInterrupt

    pipeline = fl.source(range(8)).map(mine.work).map(lambda n: n + more()).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        before = psutil.Process().children()
        write("mine.py", 22)
        def more(): return 100
        advance, Scheduler._advance = Scheduler._advance, interrupt
        try:
            versions(loader)
        except KeyboardInterrupt:
            Scheduler._advance = advance
        versions(loader)
        print(psutil.Process().children() != before)
    """
    assert output_of(tmp_path, code).splitlines() == ["1 False", "True"]


def test_a_traceback_shows_the_lines_that_ran(tmp_path):
    code = f"""{START}
    write("mine.py", "1 / 0")
    import mine
    pipeline = fl.source(range(8)).map(mine.work).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        write("mine.py", 22)
        try:
            versions(loader)
        except fl.SampleError as error:
            print("return 1 / 0" in str(error))
    """
    assert output_of(tmp_path, code) == "True"


@pytest.mark.parametrize("folder", ["site-packages", "."])
def test_an_edit_that_cannot_be_held_is_an_error_that_nothing_skips(folder, tmp_path):
    code = f"""{START}
    sys.path.append({folder!r})
    write("{folder}/package/__init__.py", 1)

    def work(n):
        try:
            import package
        except ImportError:
            return 0
        return package.work(n)

    pipeline = fl.source(range(8)).map(work).on_error("replace").batch(2)
    with fl.Loader(pipeline, 1) as loader:
        versions(loader)
        write("{folder}/package/__init__.py", 22)
        kill()
        try:
            versions(loader)
        except fl.SampleError as error:
            print("__init__.py has been written since" in str(error), loader.stats()["replaced"])
    with fl.Loader(pipeline, 1) as loader:
        versions(loader)
    """
    assert output_of(tmp_path, code).splitlines() == ["1 False", "True 0", "22 False"]


def test_a_worker_may_import_a_module_that_it_has_generated(tmp_path):
    code = f"""{START}
    def work(n):
        write("built/kernel.py", 1)
        sys.path.append(os.path.abspath("built"))
        return __import__("kernel").work(n)

    pipeline = fl.source(range(8)).map(work).batch(2)
    with fl.Loader(pipeline, 1) as loader:
        versions(loader)
    """
    assert output_of(tmp_path, code) == "1 False"
