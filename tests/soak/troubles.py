"""What goes wrong around a long run: its server goes away, and its code is edited."""

import socket
import subprocess
import sys

from tests.runtime.support import ROOT

_SERVE = """
import sys, time
from tests.sources.http_server import serve
folder, port, away = sys.argv[1:]
time.sleep(float(away))
with serve(folder, int(port)) as server:
    server.faults = [503, "cut", None, "drop", None, "short", None, 429] * (away != "0")
    print(flush=True)
    sys.stdin.read()
"""

_TRANSFORM = """
def jitter(row, rng):
    import soak_lazy

    shift = rng.integers(9, dtype=row.dtype) + soak_lazy.SHIFT + {version}
    return {{"row": row + shift, "text": f"row {{row[0]}}"}}
"""


class Server:
    """A web server in a process of its own, so that it can be killed in the middle of a reply."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._folder, self._port = folder, free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._start(0)
        self.process.stdout.readline()

    def _start(self, away):
        command = [sys.executable, "-c", _SERVE, self._folder, str(self._port), str(away)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=ROOT, **pipes)

    def go_away(self, seconds):
        """It comes back by itself, and its first replies are then broken."""
        self.close()
        self._start(seconds)

    def close(self):
        with self.process:
            self.process.kill()


def write_code(folder, version):
    """Version 0 is the one that the expected bytes come from. Each version has another size."""
    padding = "#" * version
    (folder / "soak_transform.py").write_text(_TRANSFORM.format(version=version) + padding)
    (folder / "soak_lazy.py").write_text(f"SHIFT = {version}{padding}")
