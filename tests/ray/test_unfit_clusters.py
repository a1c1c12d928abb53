import logging

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from tests.ray.nodes import ON_SECOND

NUMBERS = fl.source(range(8)).map(abs).batch(4)


def test_too_few_cpus_are_a_warning_and_the_workers_that_fit_do_it_all(cluster, caplog):
    parts = {name: fl.stream([0], lambda _: range(40), window=8) for name in "abc"}
    pipeline = fl.mix(parts, dict.fromkeys(parts, 1)).batch(6)
    expected = [batch.tolist() for batch, _ in pipeline.iterate(pipeline.init(), steps=12)]
    with fl.Loader(pipeline, 3, "ray", ray_options={"num_cpus": 2}) as loader:
        assert "has room for 2 of 3 workers. Each needs 2 CPU" in caplog.text
        assert [b.tolist() for b, _ in loader.iterate(pipeline.init(), steps=12)] == expected


def test_a_wait_for_a_resource_that_no_node_has_is_not_silent(cluster, caplog):
    class CloseOnWarning(logging.Handler):
        def emit(self, record):
            if "still wait" in record.getMessage():
                loader.close()

    loader = fl.Loader(NUMBERS, 1, "ray", ray_options={"resources": {"ssd": 1}})
    assert "has room for 0 of 1 workers" in caplog.text
    logging.root.addHandler(handler := CloseOnWarning())
    try:
        with pytest.raises(fl.LoaderError, match="closed"):
            loader.step(NUMBERS.init())
    finally:
        logging.root.removeHandler(handler)
    assert "1 of 1 workers still wait" in caplog.messages[-1]
    assert "1 ssd (0 of 0 free)" in caplog.messages[-1]


def test_a_node_without_the_package_says_so(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['functional_loader'] = None"
    )
    with (
        fl.Loader(NUMBERS, 1, "ray", worker_env={"PYTHONPATH": str(tmp_path)}) as loader,
        pytest.raises(fl.WorkerError, match=r"Ray node .*127\.0\.0\.1.* needs functional_loader"),
    ):
        loader.step(NUMBERS.init())


def test_a_failing_worker_init_is_reported_with_its_traceback(cluster):
    with (
        fl.Loader(NUMBERS, 1, "ray", worker_init=lambda info: 1 / 0) as loader,
        pytest.raises(fl.WorkerError, match=r"(?s)cannot start.*ZeroDivisionError"),
    ):
        loader.step(NUMBERS.init())


def test_a_runtime_environment_that_cannot_be_set_up_is_an_error(cluster, tmp_path):
    options = {"runtime_env": {"working_dir": f"file://{tmp_path}/absent.zip"}}
    with (
        fl.Loader(NUMBERS, 1, "ray", ray_options=options) as loader,
        pytest.raises(fl.WorkerError, match=r"(?s)cannot start.*absent\.zip"),
    ):
        loader.step(NUMBERS.init())


READERS = {
    "a source": lambda path: fl.source(sources.Tokens(path, 2, "<u2")),
    "a stream": lambda path: fl.stream([path], lambda part: np.fromfile(part, "<u2")),
    "user code": lambda path: fl.source([path] * 4).map(lambda each: len(each.read_bytes())),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_path_that_a_node_cannot_see_is_never_skipped(cluster, tmp_path, reader):
    np.arange(8, dtype="<u2").tofile(path := tmp_path / "tokens.bin")
    pipeline = READERS[reader](path).on_error("skip").batch(2)
    state = pipeline.init()  # The trainer sees the file, and the node does not.
    path.unlink()
    with fl.Loader(pipeline, 1, "ray", ray_options=ON_SECOND) as loader:
        with pytest.raises(fl.LoaderError, match=r"(?s)tokens\.bin.*Ray node.*at the same path"):
            loader.step(state)
        assert loader.stats()["skipped"] == 0
