"""Pipelines with no tuning argument, each beside the best of its hand-tuned forms."""

import argparse
from pathlib import Path

from bench.race import race
from bench.workloads import untuned

_SECONDS = 1.5


def run(folder: Path, options: argparse.Namespace) -> dict[str, dict[str, object]]:
    files = untuned.write(folder / "defaults", options.text)
    seconds = options.seconds or _SECONDS
    results = race("untuned", files, options.rounds, seconds, options.only)
    figures = {}
    for workload in untuned.WORKLOADS:
        forms = {}
        for result in results:
            name, _, form = result["name"].partition(": ")
            if name == workload:
                forms[form] = result
        if len(forms) < 2:  # `--only` has left it out.
            continue
        best = max(forms.keys() - {untuned.UNTUNED}, key=lambda form: forms[form]["rate"][0])
        for form in untuned.UNTUNED, best:
            result = forms[form]
            figures[f"{workload}, {form}"] = {
                "a second": result["rate"][0],
                "of the tuned rate": result["rate"][0] / forms[best]["rate"][0],
                "first batch, s": result["first"][0],
                "memory, MB": result["memory"][0] / 1e6,
                "padding": f"{result['padding'][0]:.2%}",
            }
    return figures
