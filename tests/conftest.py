import pytest


@pytest.fixture(autouse=True, scope="session")
def _index_cache_of_its_own(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path_factory.mktemp("indexes")))
        yield
