"""Which features and episodes are wanted, and whether the files have what the metadata promises."""

import numbers
from collections.abc import Iterable
from typing import Any

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.lerobot.metadata import Episode, Folder, Metadata


def chosen_features(
    meta: Metadata, wanted: Iterable[str] | None, windows: Iterable[str]
) -> list[str]:
    """The features that are named, and those that have a window, in the data set's order."""
    named = [wanted] if isinstance(wanted, str) else wanted
    if named is None:
        named = meta.features
    chosen = {*named, *windows}
    if unknown := chosen.difference(meta.features, ["task"]):
        raise PipelineError(
            f"The data set has no feature {min(unknown, key=str)!r}, only {list(meta.features)}."
        )
    names = [name for name in meta.features if name in chosen]
    if depth := [name for name in names if _is_depth(meta.features[name])]:
        raise SourceError(
            f"The camera {depth[0]!r} holds depth, which would be lost in 8-bit RGB. "
            "Leave it out with features=."
        )
    return names


def chosen_episodes(meta: Metadata, wanted: Iterable[int] | None) -> list[Episode]:
    """The wanted episodes that have frames, in order of their numbers."""
    if wanted is None:
        wanted = list(meta.episodes)
    named: list[Any] = list(wanted) if isinstance(wanted, Iterable) else [None]
    if not all(isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in named):
        raise PipelineError(f"episodes must be a list of episodes' numbers, not {wanted!r:.80}.")
    if unknown := set(named).difference(meta.episodes):
        raise PipelineError(
            f"The data set has no episode {min(unknown)}. It has {_listed(sorted(meta.episodes))}."
        )
    episodes = [meta.episodes[number] for number in sorted(set(named))]
    if not any(episode.length for episode in episodes):
        raise PipelineError("There is no episode with any frames to read.")
    return [episode for episode in episodes if episode.length]


def check_files(folder: Folder, episodes: list[Episode], cameras: list[str]) -> None:
    """Raises one error that names every episode whose table or video is missing."""
    lacking = {"data": [each for each in episodes if each.table not in folder.names]}
    for name in cameras:
        absent = [
            each
            for each in episodes
            if name not in each.videos or each.videos[name].path not in folder.names
        ]
        lacking[f"video of the camera {name!r}"] = absent
    faults = [
        f"no {what} for episode {_listed([each.number for each in absent])}"
        for what, absent in lacking.items()
        if absent
    ]
    if faults:
        raise SourceError(
            f"{folder.shown} lacks files that its metadata promises: it has {'; '.join(faults)}. "
            "Download them, or choose what is there with episodes= and features=."
        )


def _is_depth(feature: dict[str, Any]) -> bool:
    info = {**(feature.get("info") or {}), **(feature.get("video_info") or {})}
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _listed(numbers: list[int]) -> str:
    shown = ", ".join(map(str, numbers[:10]))
    return shown + (f" and {len(numbers) - 10:,} more, up to {numbers[-1]}" if numbers[10:] else "")
