from tests.sources.conftest import index_folder, pauses  # noqa: F401
