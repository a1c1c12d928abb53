"""What an array's attributes say about its axes and its values. TensorStore ignores them."""

import base64
import contextlib
import json
import math
import struct
import warnings
from typing import Any, NamedTuple

from functional_loader.errors import SourceError
from functional_loader.sources.formats.tensorstore_specs import MARKERS, read_key, spec_objects


class Description(NamedTuple):
    """An array's attributes, as xarray would read them.

    Attributes:
        labels: The name of each of the store's dimensions, or "".
        marker: The file that describes the array, and is there for as long as the array is.
    """

    attributes: dict[str, Any]
    labels: list[str]
    marker: str | None = None


def describe(store: Any, name: str) -> Description:
    labels = list(store.domain.labels)
    if store.kvstore is None:
        return Description({}, labels)
    spec = store.spec().to_json()
    array = next((node for node in spec_objects(spec) if node["driver"] in MARKERS), None)
    if array is None:
        return Description({}, labels)
    metadata, marker = array.get("metadata", {}), MARKERS[array["driver"]]
    if array["driver"] != "zarr":
        return Description(metadata.get("attributes", metadata), labels, marker)
    attributes = _version_2_attributes(store, name)
    if isinstance(names := attributes.get("_ARRAY_DIMENSIONS"), list):
        attributes.setdefault("_FillValue", metadata.get("fill_value"))
        # A view may have dropped or moved dimensions.
        unmoved = [{"input_dimension": number} for number in range(store.rank)]
        for label, output in zip(names, spec["transform"].get("output", unmoved), strict=False):
            if (number := output.get("input_dimension")) is not None:
                labels[number] = labels[number] or str(label)
    return Description(attributes, labels, marker)


def _version_2_attributes(store: Any, name: str) -> dict[str, Any]:
    try:
        attributes = json.loads(read_key(store.kvstore, ".zattrs", name) or "{}")
    except ValueError as error:
        warnings.warn(f"The attributes of {name} are no JSON: {error}", stacklevel=1)
        return {}
    except SourceError as error:
        if not isinstance(error.__cause__, PermissionError):  # Buckets may hide what is absent.
            raise
        return {}
    return attributes if isinstance(attributes, dict) else {}


def warn_if_encoded(attributes: dict[str, Any], name: str) -> None:
    """Records are the stored numbers. Says so where they stand for others, and how to get those."""
    scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
    gaps = {key: _numbers(attributes.get(key)) for key in ("_FillValue", "missing_value")}
    found, value = [], "x"
    if str(attributes.get("_Unsigned")).lower() == "true":
        found, value = ["_Unsigned"], "x.view(f'u{x.itemsize}')"
    if scale not in ([], [1]):
        found, value = [*found, "scale_factor"], f"{value} * {float(scale[0])}"
    if offset not in ([], [0]):
        found, value = [*found, "add_offset"], f"{value} + {float(offset[0])}"
    if missing := [number for numbers in gaps.values() for number in numbers]:
        found += [key for key in gaps if gaps[key]]
        # Compared in the stored type, since few decimals are exact in float32.
        value = f"np.where(np.isin(x, np.array({missing}).astype(x.dtype)), np.nan, {value})"
    if found:
        warnings.warn(
            f"{name} has {', '.join(found)}, which TensorStore does not apply: records hold the "
            f"stored numbers. To get their values, add .map(lambda x: {value})",
            stacklevel=3,
        )
    elif " since " in (units := str(attributes.get("units"))):
        warnings.warn(
            f"{name} holds times, and its records are the stored numbers of {units!r}. To get "
            "dates, open it with xarray.",
            stacklevel=3,
        )


def _numbers(value: Any) -> list[float]:
    """The finite numbers in an attribute. In zarr 3, xarray writes a float in Base64."""
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        with contextlib.suppress(ValueError, struct.error):
            value = list(struct.unpack("<d", base64.b64decode(value)))
    values = value if isinstance(value, list) else [value]
    return [each for each in values if type(each) in (int, float) and math.isfinite(each)]
