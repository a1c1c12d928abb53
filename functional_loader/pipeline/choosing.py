"""Chooses the settings that a pipeline leaves open, for `init` to write into the state.

A choice depends on the pipeline and the data alone: never on the seed, the host, its memory, the
workers, or whether the files are on a disk or at a URL. So all hosts begin with the same choices.
The state remembers them, so a later release may choose otherwise and still go on with an old run.
How they are chosen is therefore no part of the format. docs/formats.md says what each one does.
"""

from functional_loader.pipeline.program import Program
from functional_loader.state import Carry


def choose(program: Program) -> Carry:
    """The entries for a first state. A setting whose fixed default will do gets none."""
    chosen: dict[str, int] = {}
    return tuple((name, (chosen[name],)) for name in sorted(chosen))
