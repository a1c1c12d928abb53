"""Compiles the image module where that is possible. Without it, images go through Pillow.

`nox -s wheel` sets BUNDLED_LIBJPEG to the prefix of a libjpeg-turbo that auditwheel will copy into
the wheel. The module is then built against that one, must compile, and brings its licences along.
"""

import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "functional_loader/images/native/libimages.so"
LICENCES = ("LICENSE.md", "README.ijg")


def compile_to(target: Path, sources: Path, libjpeg: str | None = None) -> None:
    def words(variable: str, default: str = "") -> list[str]:
        return shlex.split(os.environ.get(variable, default))

    # A fused multiply and add rounds otherwise, and pixels must not depend on the processor.
    command = [*words("CC", "cc"), "-O3", "-ffp-contract=off", "-fPIC", "-shared", "-o", target]
    if libjpeg:
        command += [f"-I{libjpeg}/include", f"-L{libjpeg}/lib", f"-Wl,-rpath,{libjpeg}/lib"]
    command += [*words("CPPFLAGS"), *words("CFLAGS"), *sorted(sources.glob("*.c"))]
    subprocess.run([*command, *words("LDFLAGS"), "-ljpeg", "-lm"], check=True)


class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        in_place = Path(self.root, LIBRARY)
        is_editable = version == "editable"
        self.folder = tempfile.TemporaryDirectory(dir=in_place.parent if is_editable else None)
        built = Path(self.folder.name, in_place.name)
        bundled = os.environ.get("BUNDLED_LIBJPEG")
        try:
            compile_to(built, in_place.parent, bundled)
        except (OSError, subprocess.CalledProcessError) as error:
            if bundled:
                raise
            self.app.display_warning(f"Images will go through Pillow, more slowly: {error}")
            return
        if is_editable:
            built.replace(in_place)  # In one step, since a process may have the old one loaded.
            return
        # The library is loaded with ctypes, so it suits every Python on this platform.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["force_include"][str(built)] = LIBRARY
        if bundled:
            folder = f"functional_loader-{self.metadata.version}.dist-info/licenses/libjpeg-turbo"
            for name in LICENCES:
                licence = Path(bundled, "share/doc/libjpeg-turbo", name)
                build_data["force_include"][str(licence)] = f"{folder}/{name}"

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
