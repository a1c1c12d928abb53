import subprocess
import sys

from tests.runtime.systems import LIKE_WINDOWS
from tests.sources.http_server import serve
from tests.sources.writers import write


def test_every_reader_imports_and_files_are_read_as_on_windows(tmp_path):
    script = f"""{LIKE_WINDOWS}
from pathlib import Path
from functional_loader import sources
from tests.sources import formats

for name in sources.__all__:
    getattr(sources, name)
for make in formats.FORMATS:
    example = make(folder := Path(sys.argv[1], make.__name__))
    source = example.open([folder / name for name in example.names])
    assert formats.plain(source.__getitems__(range(5))) == example.records
source = sources.Tokens(sys.argv[2], 2, "u1", cache=Path(sys.argv[1], "cache"))
print(source[1], source[1])
"""
    write(tmp_path / "a.bin", bytes(range(250)))
    with serve(tmp_path) as server:
        command = [sys.executable, "-c", script, tmp_path, f"{server.url}/a.bin"]
        assert subprocess.check_output(command) == b"[2 3] [2 3]\n"
    assert [wanted for _, _, wanted in server.requests].count("bytes=2-3") == 1
