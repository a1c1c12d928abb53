"""`GrainIterator`: a loader and its place, in the form that code written for Grain expects.

The iterator holds one `State`, that after the last batch it handed out. Batches that workers have
computed ahead do not count. Nothing here imports Grain: its checkpoint code only calls methods.
"""

import json
from collections.abc import Awaitable, Iterator
from typing import Any, Self

from functional_loader.errors import PipelineError, StateError
from functional_loader.runtime.loader import Loader
from functional_loader.state import State, corrupt_state


class GrainIterator:
    """Yields a loader's batches, with the `get_state` and `set_state` of Grain's `DataLoader`.

    Grain's Orbax handler takes it, and so does Orbax's v1 API, which calls `save` and `load`.
    After an error, `next` tries the same batch again.

    Args:
        loader: A `fl.Loader`, or JAX's. Closing the iterator closes it.
        state: Where to begin, unless `set_state` gives another place.
        epochs: End after this many epochs from `state`. `set_state` does not move that end. By
            default there is none.

    Grain's handler restores only on as many processes as saved. Orbax's v1 API restores on any
    number.

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(6)).batch(2)
        >>> batches = fl.GrainIterator(fl.Loader(pipeline), pipeline.init(), epochs=1)
        >>> next(batches).tolist()
        [0, 1]
        >>> saved = batches.get_state()
        >>> [batch.tolist() for batch in batches]
        [[2, 3], [4, 5]]
        >>> batches.set_state(saved)
        >>> next(batches).tolist()
        [2, 3]
    """

    def __init__(self, loader: Loader, state: State, epochs: int | None = None) -> None:
        if not isinstance(loader, Loader):
            raise PipelineError(
                f"GrainIterator takes a loader, not a {type(loader).__name__}. "
                "Write fl.GrainIterator(fl.Loader(pipeline), pipeline.init(seed))."
            )
        self._loader, self._state = loader, state
        self._steps: Iterator[tuple[Any, State]] | None = loader.iterate(state, epochs)
        self._end_epoch = None if epochs is None else state.epoch + epochs

    def _steps_from(self, state: State) -> Iterator[tuple[Any, State]]:
        """The remaining steps. Raises at once if `state` does not fit the pipeline."""
        epochs = None if self._end_epoch is None else max(self._end_epoch - state.epoch, 0)
        return self._loader.iterate(state, epochs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        steps = self._steps or self._steps_from(self._state)
        self._steps = None  # A generator that has raised is finished, so a retry needs a new one.
        batch, self._state = next(steps)
        self._steps = steps
        return batch

    @property
    def state(self) -> State:
        """The state after the last batch handed out."""
        return self._state

    def get_state(self) -> bytes:
        """`state.to_dict()` as JSON."""
        return json.dumps(self._state.to_dict()).encode()

    def set_state(self, state: bytes | State) -> None:
        """Goes to a place from `get_state`, or to a `State`, and takes over its seed.

        Raises:
            StateError: The state is corrupt or belongs to another pipeline. The place stays.
        """
        place = state if isinstance(state, State) else _parsed(state)
        self._steps = self._steps_from(place)
        self._state = place

    def start_prefetch(self) -> None:
        """Does nothing, since the workers started with the loader. Grain's handler calls it."""

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API: takes the state now, and returns a coroutine that writes it."""
        name, state = _file_name(), self.get_state()

        async def write() -> None:
            folder = await directory.await_creation()
            (folder / name).write_bytes(state)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API: goes to the place that any number of processes saved."""
        # Under `partition` the processes' states differ, and only its own fits each.
        own = directory / _file_name()
        files = [own] if own.exists() else list(directory.glob("process_*-of-*.json"))
        if not files:
            raise StateError(f"{directory} holds no iterator's state. Check the item's name.")
        self.set_state(State.merge(_parsed(file.read_bytes()) for file in files))

        async def nothing_left() -> None:
            """Orbax would report an error from here as one of its own, about handlers."""

        return nothing_left()

    def close(self) -> None:
        """Ends the loader's workers. Batches and the state stay valid."""
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _file_name() -> str:
    """The name that Grain gives this process's file in a checkpoint."""
    import jax  # Orbax, the only caller, has imported it already.

    return f"process_{jax.process_index()}-of-{jax.process_count()}.json"


def _parsed(text: bytes) -> State:
    try:
        data = json.loads(text)
    except (TypeError, ValueError):
        raise corrupt_state(f"{text!r:.60} is not the JSON that get_state() gives") from None
    if isinstance(data, dict) and not data.keys() & {"format", "cursor"}:
        raise StateError(
            "This state was not saved by functional_loader. One from Grain cannot be converted, "
            "since the orders differ: restore only the model, and begin the data with a new seed."
        )
    return State.from_dict(data)
