"""Runs the benchmarks, and prints their tables."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from bench import data, defaults, media_data, report
from bench.race import race
from bench.workloads import bucket, images_cached, patches, text, volumes

RACES = ["images", "photos", "images_cached", "variants", "recipe", "recipe_v1", "small", "big"]
RACES += ["bucket", "bucket_crop", "text", "text_hf", "tokens", "packing", "packing_2048"]
RACES += ["table", "zarr", "patches", "volumes"]
OTHERS = ["defaults", "dropin", "trainer", "waves", "start", "mixes", "profiling", "scan"]
OTHERS += ["cache_building", "cache_reading", "cache_memory", "time_windows", "steering"]
OTHERS += ["hosts", "scaling", "evaluation"]
ON_REQUEST = ["evaluation", "dropin"]  # They need other libraries.
MEDIA = ["clips", "robots", "speech"]  # Their peers are in the session `bench_media`.
GPU = ["gpu_images", "gpu_big"]
ON_IMAGES = {"images", "photos", "images_cached", "recipe", "variants", "profiling", "gpu_images"}
ON_IMAGES |= {"recipe_v1", "evaluation", "bucket", "bucket_crop"}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(RACES + OTHERS + MEDIA + GPU)}"
    )
    parser.add_argument("--images", type=Path, help="a folder of class folders of JPEGs")
    parser.add_argument("--text", type=Path, help="a text with blank lines between documents")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, help="of each timed run: 3 for most workloads")
    parser.add_argument("--only", default="", help="ours, and contenders with this in their name")
    parser.add_argument("--json", type=Path, help="where to write all figures")
    parser.add_argument("--chart", type=Path, help="where to write a chart, as .png or .svg")
    options = parser.parse_args()
    options.names = options.names or [name for name in RACES + OTHERS if name not in ON_REQUEST]
    if unknown := set(options.names) - {*RACES, *OTHERS, *MEDIA, *GPU}:
        parser.error(f"there is no benchmark {min(unknown)!r}")
    if options.images and not data.image_paths(options.images):
        parser.error(f"{options.images} has no JPEGs in class folders")
    if "evaluation" in options.names and not options.images:
        parser.error("evaluation needs --images, with a folder for each of ImageNet's classes")
    if options.text and not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def files_for(options: argparse.Namespace, folder: Path) -> dict[str, str]:
    names, files = set(options.names), {}
    if names & ON_IMAGES:
        files["images"] = options.images or data.photos(folder / "photos")
    if "photos" in names:
        files["photos"] = data.mosaics(files["images"], folder / "mosaics")
    if "images_cached" in names:
        files["shrunk"] = images_cached.build(files["images"], folder / "shrunk")
    if "variants" in names:
        files["archives"] = data.archives(files["images"], folder / "archives")
    if names & {"bucket", "bucket_crop"}:
        files["bucket"] = bucket.write(files["images"], folder / "bucket")
        files["bucket_originals"] = files["bucket"] / "originals"
    if "tokens" in names:
        files["tokens"] = data.token_file(folder / "tokens.bin")
    if "table" in names:
        files["table"] = data.table(folder / "table.parquet")
        files["table_lists"] = data.table(folder / "lists.parquet", lists=True)
    if "zarr" in names:
        files["zarr"] = data.zarr(folder / "rows.zarr")
    if "patches" in names:
        files["patches"] = patches.write(folder / "weather.zarr")
    if "volumes" in names:
        files["volumes"] = volumes.write(folder / "scans")
    if names & {"text", "text_hf"}:
        files["text"] = text.write(folder / "text", options.text)
    if names & {"packing", "packing_2048"}:
        files["documents"] = data.documents(folder / "documents.npz", options.text)
    for name in names.intersection(MEDIA):
        files[name] = getattr(media_data, name)(folder / name)
    os.sync()  # Or the first contenders would share the machine with the disk's writing.
    return {name: str(path.resolve()) for name, path in files.items()}


def main() -> None:
    options, results, units = arguments(), {}, {}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Imports are timed as users have them.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUNCTIONAL_LOADER_CACHE"] = folder
        files = files_for(options, Path(folder))
        for name in options.names:
            module = importlib.import_module(f"bench.{'workloads.' * (name not in OTHERS)}{name}")
            print(f"\n## {name}\n\n{module.__doc__}\n", flush=True)
            if name == "defaults":
                results[name] = defaults.run(Path(folder), options)
                print(report.figures_table(results[name]))
            elif name not in OTHERS:
                seconds = options.seconds or getattr(module, "SECONDS", 30 if name in GPU else 3)
                results[name] = race(name, files, options.rounds, seconds, options.only)
                units[name] = module.UNIT
                print(report.race_table(results[name], module.UNIT))
            else:
                results[name] = module.run(files) if name in ON_IMAGES else module.run()
                print(report.figures_table(results[name]))
            if hasattr(module, "mixing"):
                print(f"\n{report.figures_table(module.mixing())}")
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        report.chart({name: results[name] for name in units}, units, options.chart)


if __name__ == "__main__":
    main()
