from tests.libraries.conftest import hub, pytest_unconfigure  # noqa: F401
from tests.s3.conftest import bucket, rclone_options, s3  # noqa: F401
from tests.sources.conftest import index_folder, pauses  # noqa: F401
