"""Pass small, complete NumPy arrays straight to the kernels.

Planning and scheduling take longer than multiplying a thousand rows. These functions return None
for any other input, and for any fault, which the general path then reports.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from streamcca import config, kernels
from streamcca.kernels.backend import AffineMap
from streamcca.kernels.buffers import count_columns
from streamcca.kernels.precision import compute_block_moments
from streamcca.moments.manifest import ScanOptions
from streamcca.moments.moments import Moments
from streamcca.moments.stats import Stats
from streamcca.query.planner import plan_scan
from streamcca.schema.features import FeatureSchema
from streamcca.types import Array


def scan_small_arrays(arrays: Mapping[str, Array], options: ScanOptions) -> Stats | None:
    """Return the statistics of `arrays`, which are keyed by role."""
    schema = _find_schema(arrays)
    if schema is None:
        return None
    allow_single = options.precision == "auto"
    moments = compute_block_moments(list(arrays.values()), kernels.select_backend(), allow_single)
    if moments is None:
        return None
    return Stats(schema, {None: moments}, options)


def map_small_arrays(
    arrays: Mapping[str, Array], fitted_schema: FeatureSchema, maps: Sequence[AffineMap]
) -> list[Array] | None:
    """Return the outputs of `maps`, if `arrays` have exactly the columns that they use."""
    roles = list(dict.fromkeys(role for each in maps for role in each.roles))
    if roles != list(arrays) or "x" not in arrays or fitted_schema.maps or fitted_schema.has_lags:
        return None
    schema = _find_schema(arrays)
    if schema is None or schema.variables != fitted_schema.get_variables(*roles):
        return None
    row_count = len(arrays["x"])
    outputs = []
    for each in maps:
        if row_count * len(each.names) > config.MAX_SMALL_ARRAY_VALUES:
            return None
        output = np.empty((row_count, len(each.names)))
        buffers = [arrays[role].reshape(row_count, -1) for role in each.roles]
        if len(kernels.select_backend().apply_affine_map(buffers, each, output)):
            return None
        outputs.append(output)
    return outputs


def compute_output_moments(
    arrays: Mapping[str, Array], fitted_schema: FeatureSchema, maps: Sequence[AffineMap]
) -> Moments | None:
    """Return the moments of the outputs of `map_small_arrays`, side by side."""
    outputs = map_small_arrays(arrays, fitted_schema, maps)
    if outputs is None:
        return None
    return compute_block_moments(outputs, kernels.select_backend(), allow_single=False)


def _find_schema(arrays: Mapping[str, Array]) -> FeatureSchema | None:
    """Return the schema of `arrays` if they are small, numeric, distinct and equally long."""
    for array in arrays.values():
        is_small = 0 < array.size < config.MAX_SMALL_ARRAY_VALUES and array.ndim in (1, 2)
        if not is_small or array.dtype.kind not in "biuf":
            return None
    values = arrays.values()
    if len(set(map(len, values))) > 1 or len(set(map(id, values))) < len(values):
        return None
    if sum(map(count_columns, values)) >= config.MIN_LOW_RANK_COLUMNS:
        return None
    return _plan_schema(tuple((role, array.shape[1:]) for role, array in arrays.items()))


@functools.lru_cache(maxsize=64)
def _plan_schema(row_shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> FeatureSchema:
    return plan_scan({role: np.zeros((1, *shape)) for role, shape in row_shapes}).schema
