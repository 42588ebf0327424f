"""Define the mixin of models that predict y."""

import functools
from dataclasses import replace
from typing import Unpack

import numpy as np

from streamcca.exceptions import InputError
from streamcca.kernels.backend import AffineMap
from streamcca.linalg.decomposition import solve_least_squares
from streamcca.linalg.problem import divide_or_zero
from streamcca.models.base import Options, result
from streamcca.models.model import Model, Output, Rows, WriteOptions, get_fitted
from streamcca.models.summary import Table
from streamcca.moments.moments import Moments, format_gigabytes, get_memory_bytes
from streamcca.moments.stats import Stats
from streamcca.readers import cubes
from streamcca.schema.features import COVARIATES
from streamcca.types import Array, Data, Path, Views

_MAX_UNCHECKED_BYTES = 1 << 26
_MAX_GRID_COMPONENTS = 20


class Predictor(Model):
    """The methods of a model that predicts y from X.

    Attributes
    ----------
    coef_ : ndarray of shape (q, p)
        Slopes in original units, such that `predict(X) == X @ coef_.T + intercept_`.
    intercept_ : ndarray of shape (q,)
        The prediction at X = 0.
    covariate_coef_ : ndarray of shape (q, c)
        The slopes of any covariates, whose effect `predict` includes.

    Examples
    --------
    >>> model = sc.PLSRegression(1).fit(X, Y)
    >>> np.allclose(model.predict(X), X @ model.coef_.T + model.intercept_)
    True
    """

    _metric = "rmse"

    @result("y", "x", resampled=True)
    def coef_(self) -> Array:
        return self._compute_coefficients(slice(len(self._fit.get_units(0).shift)))

    @result("y", "covariates")
    def covariate_coef_(self) -> Array:
        return self._compute_coefficients(slice(len(self._fit.get_units(0).shift), None))

    @result("y", resampled=True)
    def intercept_(self) -> Array:
        output = self._prediction_map
        return output.offset - output.shift @ output.matrix @ output.second_matrix

    def predict(self, X: Data, *, covariates: Data | None = None) -> Rows:
        """The predicted y of some rows.

        Parameters
        ----------
        X, covariates : data
            As for `transform`.

        Returns
        -------
        array of shape (n, q), or (n,) if y had one dimension
            Of the same kind as the result of `transform`. If y was a cube, a cube gives a field
            on y's grid.

        Examples
        --------
        >>> sc.LinearRegression().fit(X, penguins["body_mass_g"]).predict(X[:2]).round()
        array([3618., 3837.])
        """
        (predictions,) = self._compute_output("predictions", X, None, covariates, grid_role="y")
        return predictions[..., 0] if self._source.schema.flat_y else predictions

    def predict_labels(self, X: Data, *, covariates: Data | None = None) -> Rows:
        """The class of each row, for a model that was fitted on labels.

        `CCA` and `SparseCCA` apply the linear discriminant rule to X's scores, with the classes'
        shares as priors. The other models give the class with the greatest prediction.

        Parameters
        ----------
        X, covariates : data
            As for `transform`.

        Returns
        -------
        array of shape (n,)
            Of the same kind as the result of `transform`, with None for an incomplete row.

        Examples
        --------
        >>> model = sc.PLSRegression(2).fit(X, penguins["species"])
        >>> model.predict_labels(X[::200]).tolist()
        ['Adelie', 'Gentoo']
        """
        fitted = self._get_fitted()
        views = self._check_views(X, None, allow_empty=True)
        maps = fitted._build_output_maps("labels", views)
        (indices,), samples = fitted._collect_outputs(maps, views, covariates)
        levels = np.array([*(fitted._fit.schema.get_variables("y")[0].levels or ()), None], object)
        if isinstance(indices, np.ndarray):
            return np.array(_look_up_levels(indices[:, 0], levels).tolist())
        labels = indices[:, 0].map_blocks(_look_up_levels, levels=levels, meta=levels[:0])
        return cubes.as_cube(labels, samples, self._name) if samples else labels

    def predict_to(self, path: Path, X: Data, **options: Unpack[WriteOptions]) -> int:
        """Stream predictions to storage, in row order.

        Parameters
        ----------
        path, X, **options
            As for `transform_to`. If `keep` has a response, its prediction ends in `_predicted`.

        Returns
        -------
        int
            The number of rows written.

        Examples
        --------
        >>> sc.Ridge().fit(X, Y).predict_to("predictions.zarr", "penguins.parquet")
        333
        """
        return self._write_output("predictions", path, self._check_views(X, None, True), **options)

    def _compute_y_slopes(self) -> Array:
        """Return the (k, q) slopes of y on X's scores, in the units of the solve."""
        solution = self._fit.solution
        return solve_least_squares(solution.score_cov[0, 0], solution.axes[1].structure[0].T)

    @functools.cached_property
    def _prediction_map(self) -> AffineMap:
        fit = self._fit
        y = fit.get_units(1)
        scores = fit.build_linear_map(0, fit.compute_coefficients(0), fit.schema.list_features("y"))
        matrix, slopes = scores.matrix, self._compute_y_slopes() * y.scale
        offset = y.shift + (y.remainder + scores.offset @ slopes)
        if covariates := fit.units.get(COVARIATES):  # add back their own effect on y
            count = len(covariates.shift)
            matrix = np.column_stack([matrix, np.eye(len(matrix), count, count - len(matrix))])
            slopes = np.concatenate([slopes, y.slopes])
            offset -= covariates.remainder @ y.slopes
        return replace(scores, matrix=matrix, second_matrix=slopes, offset=offset)

    def _build_class_score_map(self) -> AffineMap:
        """Map rows to a score for each class, of which the greatest gives the label."""
        return self._prediction_map

    def _build_output_maps(self, output: Output, views: Views) -> list[AffineMap]:
        if output == "predictions":
            return [self._prediction_map]
        if output != "labels":
            return super()._build_output_maps(output, views)
        target, *others = self._fit.schema.get_variables("y")
        if others or target.levels is None:
            raise InputError(
                "Labels need a y that is one categorical column. Fit on text labels, or read "
                "numbered classes with categorical=."
            )
        return [
            replace(self._build_class_score_map(), names=[target.name], postprocess=_find_argmax)
        ]

    def _compute_coefficients(self, columns: slice) -> Array:
        output = self._prediction_map
        matrix = output.matrix[columns]
        size = 8 * len(matrix) * len(output.names)
        if size > _MAX_UNCHECKED_BYTES and size > get_memory_bytes() / 4:
            raise AttributeError(
                f"coef_ would take {format_gigabytes(size)}. Use predict, which needs none."
            )
        return (matrix @ output.second_matrix).T

    def _build_metric_maps(self) -> list[AffineMap]:
        """Map rows to predicted and actual y, both less the fitted shift to keep their digits."""
        predicted, shift = self._prediction_map, self._fit.get_units(1).shift
        actual = AffineMap(["y"], predicted.names, shift, np.eye(len(shift)), np.zeros(len(shift)))
        return [replace(predicted, offset=predicted.offset - shift), actual]

    def _compute_metric(self, outputs: Moments) -> float:
        return float(compute_r2(*_sum_squares(outputs)).mean())

    def _compute_sums_of_squares(self, moments: Moments) -> tuple[Array, Array]:
        """Return the residual and total sums of squares of each response in `moments`."""
        return _sum_squares(self._fit.map_moments(moments, Predictor._build_metric_maps(self)))

    def _compute_held_out_sums(self, moments: Moments) -> dict[str, Array]:
        return {"rmse": self._compute_sums_of_squares(moments)[0]}

    def _build_coefficient_table(self) -> Table:
        fit = self._fit
        rows = ["(intercept)", *fit.get_labels("x"), *fit.get_labels("covariates")]
        values = np.column_stack([self.intercept_, self.coef_, self.covariate_coef_]).T
        return Table(rows, fit.get_labels("y"), values)


def get_predictor(model: Model) -> Predictor:
    """Return the solved snapshot of `model`, which must predict."""
    fitted = get_fitted(model)
    if not isinstance(fitted, Predictor):
        raise InputError(f"{fitted._name} makes no predictions. Use plot.loadings.")
    return fitted


def build_component_grid(stats: Stats, max_count: object) -> Options:
    """Return candidates with 1 to `max_count` components, or as many as every fold allows."""
    if not isinstance(max_count, int):
        min_row_count = stats.n_rows - max(part.n_rows for part in stats.parts.values())
        width = len(stats.schema.list_features("x"))
        max_count = max(1, min(_MAX_GRID_COMPONENTS, width, min_row_count - 1))
    return {"n_components": range(1, max_count + 1)}


def compute_r2(residual: Array, total: Array) -> Array:
    """Return R². As in scikit-learn, a constant response scores 1 if predicted and 0 if not."""
    return np.where(total > 0, 1 - divide_or_zero(residual, total), residual == 0)


def _sum_squares(moments: Moments) -> tuple[Array, Array]:
    """Return the residual and total sums of squares from the `moments` of (predicted, actual)."""
    q = len(moments.shift) // 2
    squares, products = moments.comoment.diagonal(), moments.comoment.diagonal(q)
    bias = (moments.shift[:q] - moments.shift[q:]) + (moments.remainder[:q] - moments.remainder[q:])
    scatter = np.maximum(squares[:q] - 2 * products + squares[q:], 0)
    return scatter + moments.weight * bias**2, squares[q:]


def _find_argmax(tile: Array, class_scores: Array) -> Array:
    return class_scores.argmax(axis=1)[:, None]


def _look_up_levels(indices: Array, levels: Array) -> Array:
    return levels[np.nan_to_num(indices, nan=-1).astype(int)]
