"""The command line. Standard output carries the answer alone, and a mistake is one line."""

import argparse
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

from functional_loader.errors import LoaderError
from functional_loader.tools import commands
from functional_loader.tools.targets import Mistake

_PROGRAM = "functional-loader"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if (number := int(text)) >= least:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {least}")

    return parse


def _record(text: str) -> int | tuple[str, int, str | None]:
    if text.isdecimal():
        return int(text)
    match = re.fullmatch(r"(.+?):(\d+)(?::(.+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a record, such as 12 or web:12")
    return match[1], int(match[2]), match[3]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_PROGRAM, description="See inside a pipeline, or store it.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(
        name: str, summary: str, has_state: bool = True, has_seed: bool = True
    ) -> argparse.ArgumentParser:
        own = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(command=getattr(commands, name))
        own.add_argument(
            "pipeline", help="file.py:name or module:name: a pipeline, or a function returning one"
        )
        if has_seed:
            start = own.add_mutually_exclusive_group()
            start.add_argument("--seed", type=_at_least(0), help="the run's seed (default: 0)")
        if has_state:
            start.add_argument(
                "--state", metavar="FILE", help="JSON from state.to_dict(), or - for standard input"
            )
            own.add_argument(
                "--step",
                type=_at_least(0),
                default=0,
                metavar="N",
                help="skip N steps first: the first batch is step 0",
            )
        own.add_argument("--json", action="store_true", help="answer in JSON")
        own.add_argument("--traceback", action="store_true", help="show an error in full")
        return own

    profile = verb("profile", "Time every stage, and count the workers needed.")
    profile.add_argument(
        "--steps", type=_at_least(1), default=20, metavar="N", help="steps to measure (default: 20)"
    )
    profile.add_argument(
        "--step-time", type=float, metavar="SECONDS", help="what your model takes for a step"
    )
    verb("preview", "Write a page or a picture of one batch.").add_argument(
        "path", nargs="?", default="preview.html", help=".html or .png (default: preview.html)"
    )
    verb("explain", "List the records in one batch.")
    find = verb("find", "List the steps and rows in which some records come.")
    find.add_argument(
        "records",
        nargs="+",
        type=_record,
        metavar="RECORD",
        help="NUMBER, SOURCE:NUMBER or, in a stream, SOURCE:NUMBER:FILE, as explain lists them",
    )
    find.add_argument(
        "--steps", type=_at_least(0), required=True, metavar="N", help="how many steps to search"
    )
    check = verb("check", "Load one epoch and list every bad record. Exits 1 if any is.", False)
    check.add_argument(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="after which a record counts as hung (default: 60)",
    )
    cache = verb("cache", "Build what is missing of a cache.", has_state=False, has_seed=False)
    cache.add_argument(
        "path", nargs="?", help="where to store it (default: the pipeline calls fl.cache itself)"
    )
    cache.add_argument("--version", help="as in fl.cache: needed with a path")
    cache.add_argument(
        "--allow-change", metavar="KEY", help="as in fl.cache: the key that an error gave"
    )
    cache.add_argument(
        "--append", action="store_true", default=None, help="compute only the files that are new"
    )
    cache.add_argument("--executor", choices=["process", "thread", "ray"])
    for own in check, cache:
        own.add_argument(
            "--workers",
            type=_at_least(0),
            metavar="N",
            help="how many (default: one for each core)",
        )
    return parser


@contextmanager
def _own_output() -> Iterator[TextIO]:
    """Standard output, for the answer alone. All else that is written to it goes to stderr."""
    with ExitStack() as stack:
        output: Any = sys.stdout
        if sys.stdout is sys.__stdout__:  # Or else a notebook runs this, and goes on afterwards.
            # This holds for workers, C libraries and exit handlers too, so it is never undone.
            output.flush()
            stack.enter_context(suppress(BrokenPipeError))  # The reader may be `head`.
            style: dict[str, Any] = {"encoding": output.encoding, "errors": "backslashreplace"}
            output = stack.enter_context(open(os.dup(1), "w", **style))
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield output


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if `check` found a fault, or 2 if the command could not be carried out."""
    words = list(sys.argv[1:] if argv is None else argv)
    with _own_output() as output:
        try:
            with redirect_stdout(output):  # For --help.
                arguments = _parser().parse_args(words)
            answer: commands.Answer = arguments.command(arguments)
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            if "--traceback" in words:
                traceback.print_exception(error)
            kind = "" if isinstance(error, LoaderError) else f"{type(error).__name__}: "
            why = commands.first_line(f"{kind}{error}")
            print(f"{_PROGRAM}: {why}", file=sys.stderr)
            answer = commands.Answer("", {"error": why}, 2)
        text = json.dumps(answer.data, indent=2) if "--json" in words else answer.text
        output.write(text and f"{text}\n")
    return answer.status
