"""Every check, each in an environment of its own. `nox` alone runs the quick tests."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "uv|venv"
nox.options.download_python = "never"

# Every worker imports anew, so without cached bytecode the tests take several times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.15"]
PYTEST = ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "psutil"]
LINTERS = ["ruff==0.17.8", "mypy==2.5.0", "import-linter", "types-tqdm", "ray==2.61.0"]
TORCH = ["torch==2.14.1", "torchvision==0.29.1"]
JAX_CUDA = "jax[cuda13]"  # The CUDA that torch brings.
JAX_TOOLS = ["optax", "orbax-checkpoint", "scikit-learn", "tokenizers"]
TRAINERS = ["lightning", "transformers", "datasets", "accelerate", "trl"]
TOKENIZERS = ["transformers", "gigatoken", "fastokens", "tiktoken"]
# What MaxText's trainer imports. Its extras would add an accelerator's libraries and cloud clients.
MAXTEXT = ["maxtext==0.2.7", "jax==0.12.0.1", "flax==0.12.12", "orbax-checkpoint==0.12.13"]
MAXTEXT += ["grain==0.2.19", "tokamax==0.0.18", "qwix==0.1.10", "pathwaysutils==0.1.14"]
MAXTEXT += ["aqtp", "chex", "datasets", "drjax", "jaxtyping", "jinja2", "jsonlines", "omegaconf"]
MAXTEXT += ["ml-collections", "optax", "pillow", "pydantic", "sentencepiece", "sympy"]
MAXTEXT += ["tensorboardx", "tiktoken", "transformers"]
AROUND_TORCH = ["timm", "lightning", "accelerate", "torch-geometric", "monai"]
AZURITE = "azurite@3.35.0"
ARRAYS = ["h5py", "zarr", "xarray", "netCDF4", "dask", "hdf5plugin", "xbatcher"]
WRITERS = ["datasets", "protobuf", "pylance", "deltalake", "litdata"]
WRITERS += ["brotli", "python-snappy", "zstd", "xxhash"]  # For Mosaic's.
FORMATS = "images,tensorstore,arrow,parquet,array-record,tfrecord,cache,remote"
MANUAL = ["-e", f".[{FORMATS},video,audio,lerobot,jax,torch]", *TORCH, *TRAINERS, *JAX_TOOLS]
MANUAL += ["jraph", "pandas", "xarray", "zarr"]

QUICK = [
    *map(str, Path("tests").glob("test_*.py")),
    *(f"tests/{name}" for name in ("order", "pipeline", "laws", "stored", "runtime")),
    *(f"tests/{name}" for name in ("storage", "sources", "images", "tools", "caching")),
]


def pytest(session, *paths, parallel=True, backend=None, within=()):
    workers = ["-n", str(min(os.cpu_count() or 1, 4)), "--dist", "worksteal"] if parallel else []
    python = str(Path(session.bin, "python"))
    command = [*within, python, "-m", "pytest", *workers, *(session.posargs or paths)]
    session.run(*command, env={"BACKEND": backend}, external=bool(within))


def loopback_only(*options):
    """A command prefix, so that no client can look for a cloud's metadata address."""
    unshare = ["unshare", "-n"] if os.geteuid() == 0 else ["unshare", "-rn"]
    return [*unshare, *options, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@nox.session
def tests(session):
    """Lint, types, and the tests that need no framework and no server, but for the slow ones."""
    session.install("-e", f".[{FORMATS}]", "pandas", "requests", *PYTEST, *LINTERS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    pytest(session, *QUICK, "-m", "not slow")


@nox.session
def slow(session):
    """The rest of those tests, such as the laws on worker processes."""
    session.install("-e", f".[{FORMATS}]", "pandas", "requests", *PYTEST)
    pytest(session, *QUICK, "-m", "slow")


@nox.session(python=PYTHONS[-1])
def newest(session):
    """`tests` and `slow` on the newest Python, but for those of ArrayRecord, which lacks wheels."""
    formats = FORMATS.replace("array-record,", "")
    session.install("-e", f".[{formats}]", "pandas", "requests", *PYTEST)
    needing_it = (
        "tests/sources/test_array_record.py",
        "tests/storage/test_local.py",
        "tests/storage/test_checksums.py",
    )
    ignored = [f"--ignore={path}" for path in needing_it]
    pytest(session, *QUICK, *ignored, "-k", "not a.array_record and not array_records")


@nox.session(python=PYTHONS)
def numpy(session):
    """With only the required dependencies, and the laws on more pipelines."""
    session.install("-e", ".", *PYTEST)
    session.env["LAW_EXAMPLES"] = "50"
    pytest(session, "tests/backends", "tests/order", "tests/laws", "tests/stored", backend="numpy")


@nox.session(python=PYTHONS)
def jax(session):
    """With JAX, and no torch."""
    session.install("-e", ".[jax,images,tensorstore]", *JAX_TOOLS, *PYTEST)
    pytest(session, "tests/backends", "tests/jax", backend="jax", parallel=False)


@nox.session(python=PYTHONS)
def torch(session):
    """With torch, and no JAX."""
    session.install("-e", ".[torch,images]", *TORCH, "scikit-learn", *PYTEST)
    pytest(session, "tests/backends", "tests/torch", backend="torch", parallel=False)


@nox.session(python=PYTHONS)
def tensorstore(session):
    """With TensorStore, and no framework."""
    session.install("-e", ".[tensorstore]", *PYTEST)
    pytest(session, "tests/backends", "tests/sources/test_tensorstore.py", backend="tensorstore")


@nox.session
def trainers(session):
    """Lightning, the Hugging Face Trainer and Accelerate."""
    session.install("-e", ".[torch,images,tfrecord]", *TORCH, *TRAINERS, *PYTEST)
    pytest(session, "tests/trainers", parallel=False)


@nox.session
def grain(session):
    """`GrainIterator` in the checkpoint code of Grain and Orbax."""
    session.install("-e", ".[jax]", "grain", "orbax-checkpoint", *PYTEST)
    pytest(session, "tests/frameworks/test_grain.py", parallel=False)


@nox.session
def text(session):
    """`fl.tokenize` with each library, and `fl.chat` under real templates. Downloads tokenizers."""
    session.install("-e", ".[cache]", *TOKENIZERS, "jinja2", *PYTEST)
    session.install("--no-deps", "trl")  # Only its copies of the models' templates are read.
    pytest(session, "tests/text", parallel=False)
    session.install("tokenizers>=1")  # It has another API, and transformers holds it back.
    pytest(session, "--noconftest", "tests/text/test_tokenizers_versions.py", parallel=False)


@nox.session(python="3.12")
def maxtext(session):
    """Trains a tiny MaxText model on the CPU, and resumes it on fewer processes. Needs Linux."""
    session.install("-e", ".", *MAXTEXT, *PYTEST)
    # As it ends, MaxText signals other programs' processes. In a PID namespace it sees none.
    isolated = loopback_only("--pid", "--fork", "--mount-proc")
    pytest(session, "tests/frameworks/test_maxtext.py", parallel=False, within=isolated)


@nox.session(python="3.12")
def torchtitan(session):
    """Trains a tiny torchtitan model on the CPU, and resumes it on fewer ranks. Needs Linux."""
    # This torchtitan allows tokenizers 1, but calls methods that it lacks.
    pinned = ["torchtitan==0.4.0", "torch==2.15.0", "tokenizers<1"]
    session.install("-e", ".[torch]", *pinned, *PYTEST)
    pytest(session, "tests/frameworks/test_torchtitan.py", parallel=False, within=loopback_only())


@nox.session
def dropin(session):
    """A dataset's DataLoader inside timm, Lightning, Accelerate, PyTorch Geometric and MONAI."""
    session.install("-e", ".[torch]", *TORCH, *AROUND_TORCH, "torchdata", *PYTEST)
    pytest(session, "tests/dropin", parallel=False)


@nox.session
def augmentations(session):
    """Beside torchvision's transforms and albumentations."""
    session.install("-e", ".[torch,images]", *TORCH, "albumentations", *PYTEST)
    pytest(session, "tests/augmentations", parallel=False)


@nox.session
def libraries(session):
    """Data that other libraries write or have open, and a stand-in for the hub. Needs Linux."""
    session.install("-e", f".[{FORMATS},huggingface]", *TORCH, *ARRAYS, *WRITERS, *PYTEST)
    # Only its writer is used, and its requirements would hold back NumPy and the hub's client.
    session.install("--no-deps", "mosaicml-streaming")
    pytest(session, "tests/libraries", parallel=False, within=loopback_only())


@nox.session
def s3(session):
    """Against a real S3 server and Azure's emulator. Needs Linux, rclone and npm."""
    session.install("-e", f".[{FORMATS},huggingface]", "azure-storage-blob", "trustme", *PYTEST)
    folder = Path(session.create_tmp()).absolute()
    quietly = ["--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
    session.run_install("npm", "install", f"--prefix={folder}", *quietly, AZURITE, external=True)
    session.env["AZURITE"] = str(folder / "node_modules/.bin/azurite-blob")
    pytest(session, "tests/s3", parallel=False, within=loopback_only())


@nox.session
def ray(session):
    """On a real two-node cluster. Needs Linux."""
    session.install("-e", ".[ray,images,cache]", *PYTEST)
    pytest(session, "tests/ray", parallel=False, within=loopback_only())


@nox.session
def media(session):
    """Video, sound and robot data. Needs Linux, and rclone on PATH."""
    session.install("-e", ".[video,audio,lerobot,remote,jax]", "optax", "pandas", *PYTEST)
    pytest(session, "tests/media", within=loopback_only())


def install_pillow_simd(session):
    session.install("--no-cache-dir", "-e", ".[simd]", env={"CC": "cc -mavx2"})
    session.run("python", "-c", "import PIL; assert '.post' in PIL.__version__, PIL.__version__")


@nox.session
def simd(session):
    """The image tests on Pillow-SIMD. Needs AVX2, a C compiler, and libjpeg and zlib headers."""
    session.install(*PYTEST)
    install_pillow_simd(session)
    pytest(session, "tests/images")
    session.install("cykooz.resizer")
    session.run("python", "-c", "import PIL, cykooz_resizer; assert '.post' in PIL.__version__")
    pytest(session, "tests/images")


@nox.session
def fuzz(session):
    """The compiled image module on corrupt JPEGs, under sanitisers. Needs gcc and libjpeg-turbo."""
    session.install("-e", ".[images]", "hatchling", *PYTEST)
    pytest(session, "tests/fuzz", parallel=False)


@nox.session(python=PYTHONS[0], venv_backend="uv")
@nox.parametrize(
    "extra", ["formats", "jax", "torch", "ray"], ids=["formats", "jax", "torch", "ray"]
)
def lowest(session, extra):
    """With the lowest versions that pyproject.toml allows."""
    extras = FORMATS if extra == "formats" else f"{extra},images,cache"
    session.install("--resolution", "lowest-direct", "-e", f".[{extras}]")
    frozen = Path(session.create_tmp(), "frozen.txt")
    listed = session.run(
        "uv", "pip", "freeze", "--exclude-editable", "-q", silent=True, stderr=None
    )
    frozen.write_text(listed)
    tools = {
        "formats": ["pandas", "requests"],
        "jax": [*JAX_TOOLS, "orbax-checkpoint==0.11.13"],  # The newest fails on the lowest JAX.
        "torch": ["torchvision", "scikit-learn"],
    }
    session.install("-c", str(frozen), *tools.get(extra, ()), *PYTEST)
    if extra == "formats":
        pytest(session, *QUICK)
    else:
        within = loopback_only() if extra == "ray" else ()
        pytest(session, f"tests/{extra}", parallel=False, within=within)


@nox.session
def packaging(session):
    """The wheel, the sdist and a git URL, each in a clean environment."""
    session.install("build", "uv", "numpy", *PYTEST)
    pytest(session, "tests/packaging", parallel=False)


@nox.session
def wheel(session):
    """Builds into dist/ a wheel that holds libjpeg-turbo 3. Needs Linux, gcc and micromamba."""
    session.install("build", "auditwheel", "patchelf", "uv", *PYTEST)
    folder = Path(session.create_tmp(), "wheel").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    libjpeg = folder / "libjpeg"
    create = ["micromamba", "create", "-qy", "-p", libjpeg, "-c", "conda-forge", "libjpeg-turbo=3"]
    session.run(*create, external=True)
    build = ["python", "-m", "build", "--wheel", "--installer=uv", "--outdir", folder / "linked"]
    session.run(*build, env={"BUNDLED_LIBJPEG": str(libjpeg)})
    session.run("auditwheel", "repair", "-w", folder, *folder.glob("linked/*.whl"))
    (built,) = folder.glob("*.whl")
    shutil.rmtree(libjpeg)

    # The tests run from a copy, since in the checkout they would import its source.
    checkout = Path.cwd()
    shutil.copytree("tests", folder / "tests")
    shutil.copy("pyproject.toml", folder)
    bare = ["sh", checkout / "tests/wheel/bare.sh"]
    session.chdir(folder)
    install = ["uv", "pip", "install", "--reinstall-package=functional-loader", f"{built}[images]"]
    session.run(*bare, *install, external=True)
    pytest(session, "tests/wheel", "tests/images", parallel=False, within=bare)
    (checkout / "dist").mkdir(exist_ok=True)
    shutil.copy(built, checkout / "dist")


@nox.session
def docs(session):
    """Runs every example in the docs and the docstrings, and builds the site into site/."""
    session.install(*MANUAL, "zensical>=0.1.6,<0.2", "mkdocstrings-python", "ruff", *PYTEST)
    session.run("zensical", "build", "--clean", "--strict")
    pytest(session, "tests/docs", parallel=False)


@nox.session
def released(session):
    """The states, indexes, ranges, manifests and caches of earlier releases. Needs git."""
    session.install("-e", ".[array-record,arrow,cache,remote,tensorstore,tfrecord,video]", *PYTEST)
    pytest(session, "tests/released", parallel=False)


@nox.session
def soak(session):
    """200,000 steps with random kills, outages, edits, rewinds and resumes. Needs Linux."""
    session.install("-e", ".[remote]", *PYTEST)
    pytest(session, "tests/soak", "-s", parallel=False, within=loopback_only())


@nox.session
def gpu(session):
    """JAX, torch and the trainers on a real card. Needs an NVIDIA GPU."""
    session.install("-e", ".[jax,torch,images]", JAX_CUDA, *TORCH, *TRAINERS, *JAX_TOOLS, *PYTEST)
    pytest(session, "tests/gpu", parallel=False)


@nox.session
def bench(session):
    """The benchmarks. Try `nox -s bench -- --help`; `--simd` runs them on Pillow-SIMD."""
    peers = [*TORCH, "grain", "opencv-python-headless", "datasets", "tokenizers<1", "zephon==0.2.0"]
    peers += ["xarray", "zarr", "xbatcher", "torchio<2", "nibabel"]
    peers += ["gigatoken"]
    peers += ["webdataset", "litdata==0.2.78"]
    peers += ["nvidia-dali-cuda120", "tensorflow-cpu"] * (sys.platform == "linux")
    peers += AROUND_TORCH * ("dropin" in session.posargs)
    peers += ["timm"] * ("evaluation" in session.posargs)
    peers += [JAX_CUDA] * ("gpu_big" in session.posargs)
    extras = ".[images,tensorstore,parquet,cache,remote,jax,ray]"
    session.install("-e", extras, *peers, "matplotlib", "psutil")
    if "--simd" in session.posargs:
        session.run("uv", "pip", "uninstall", "pillow")
        install_pillow_simd(session)
    session.run("python", "-m", "compileall", "-q", "-j0", session.virtualenv.location, "bench",
                "functional_loader", silent=True, success_codes=[0, 1])  # fmt: skip
    session.run("python", "-m", "bench", *(word for word in session.posargs if word != "--simd"))


@nox.session(python="3.12")
def bench_media(session):
    """The benchmarks `clips`, `robots` and `speech`. Needs Linux, and micromamba on PATH."""
    peers = ["lerobot[dataset]==0.7.1", "lhotse==1.33.0", "torchaudio"]
    session.install("-e", ".[images,parquet]", "soundfile", "soxr", *peers, "psutil")
    # LeRobot works only with an older PyAV, so ours goes where only our contenders look.
    session.install("--target", f"{session.virtualenv.location}/own_pyav", "av>=18.1")
    ffmpeg = Path(".nox/ffmpeg").resolve()  # torchcodec brings none.
    if not ffmpeg.exists():
        create = ["micromamba", "create", "-qy", "-p", str(ffmpeg), "-c", "conda-forge", "ffmpeg=8"]
        session.run_install(*create, external=True)
    env = {"LD_LIBRARY_PATH": str(ffmpeg / "lib"), "HF_HUB_OFFLINE": "1", "SVT_LOG": "1"}
    session.run(
        "python", "-m", "bench", *(session.posargs or ["clips", "robots", "speech"]), env=env
    )
