"""A worker's environment variables, which keep it to one core and off the GPU, and its logging."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

_ONE_THREAD = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",  # Arrow and torch follow it too.
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_DEFAULTS = {
    **dict.fromkeys(_ONE_THREAD, "1"),
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # Or importing Arrow starts a thread.
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
}

# Otherwise glibc gives a sample's or a block's memory back, and faults it in again for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}

_PLAIN = (str, int, float, type(None))

unpacking = False
"""True in a worker while it imports the pipeline's modules, any of which may make a loader."""


def variables(inherited: Mapping[str, str], asked: Mapping[str, str | None]) -> dict[str, str]:
    """A worker's environment: the trainer's, then our defaults, then the user's `worker_env`."""
    merged = {**_KEEP_MEMORY, **inherited, **_DEFAULTS, **asked}
    return {name: value for name, value in merged.items() if value is not None}


def log_levels() -> dict[str, int]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: level for name, each in loggers.items() if (level := getattr(each, "level", 0))}


def forward_logs(levels: Mapping[str, int], send: Callable[[dict[str, Any]], None]) -> None:
    """In a worker: takes the trainer's levels, and sends it each log record as plain data."""
    logging.root.setLevel(logging.NOTSET)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(_Forwarder(send))


def log_forwarded(*records: dict[str, Any]) -> None:
    """In the trainer: gives a worker's log records to the handlers."""
    for fields in records:
        if (logger := logging.getLogger(fields["name"])).isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Turns the arguments and the traceback into text.
            plain = {k: v if type(v) in _PLAIN else repr(v) for k, v in vars(record).items()}
            self._send({**plain, "msg": record.message, "args": None, "exc_info": None})
        except Exception:
            self.handleError(record)
