"""Adapt the models to scikit-learn. No other module imports it."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import RegressorTags, Tags, check_array

from streamcca.exceptions import InputError
from streamcca.models import MODEL_CLASSES, cca, cca_variants, pca, pls, regression
from streamcca.models.model import Model, Rows
from streamcca.models.transformer import Transformer
from streamcca.moments.stats import Stats
from streamcca.query.source import is_lazy
from streamcca.storage.registry import list_class_names
from streamcca.types import Array, Data

_TABLE_LIBRARIES = {"anndata", "pandas", "polars", "pyarrow"}


class Estimator(BaseEstimator, Model):
    """Adds the parameters, tags and input checks of scikit-learn to a model."""

    _not_fitted_error = NotFittedError

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__ and cls.__name__ in MODEL_CLASSES:
            cls.__doc__ = MODEL_CLASSES[cls.__name__].__doc__

    def _clone_unfitted(self) -> Self:
        return clone(self)

    def _check_scores(self, scores: Rows) -> Rows:
        return scores if is_lazy(scores) else check_array(scores, ensure_all_finite="allow-nan")

    def _check_data(self, data: Any, name: str, allow_empty: bool) -> Data | None:
        """Apply `check_array` to plain arrays. It would load or flatten lazy data and frames."""
        is_y = name == "y"
        if isinstance(data, Stats):
            raise InputError(f"{name} holds statistics, not rows. Use fit_stats.")
        if type(data) is np.ndarray and data.dtype.kind in "biuf" and data.size:
            if data.ndim == 2 or (data.ndim == 1 and is_y):
                return data
        elif data is None or is_lazy(data) or list_class_names(data) & _TABLE_LIBRARIES:
            if is_y and isinstance(data, list) and _has_labels(data):
                return np.array(data, object)
            return data
        is_structured = getattr(getattr(data, "dtype", None), "names", None)
        is_cube = len(getattr(data, "shape", ())) > 2  # its reader asks for sample_dims
        if is_structured or is_cube or isinstance(data, np.ma.MaskedArray):
            return data
        if is_y and not hasattr(data, "tocsr"):
            data = np.asarray(data)
            if data.ndim == 1 and _has_labels(data):
                return data
        return check_array(
            data,
            accept_sparse="csr",
            ensure_all_finite=False,  # the kernel finds these at no cost, and names the row
            ensure_2d=not is_y,
            ensure_min_samples=0 if allow_empty else 1,
            estimator=self,
            input_name=name,
        )

    def __sklearn_is_fitted__(self) -> bool:
        return self._snapshot is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = "y" in self._roles
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "error"
        if self._metric == "rmse":
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def _has_labels(values: list[object] | Array) -> bool:
    """Return whether a y holds class labels. A list of strings is paths, unless one repeats."""
    if isinstance(values, list):
        return all(isinstance(value, str) for value in values) and len(set(values)) < len(values)
    return any(isinstance(value, str | bytes) for value in values[:100])


class SklearnTransformer(TransformerMixin, Estimator):
    # For `set_output`, scikit-learn wraps only the methods that a subclass of its mixin defines.
    transform = Transformer.transform
    fit_transform = Transformer.fit_transform


def _make_x_optional(method: Callable[..., Rows]) -> Callable[..., Rows]:
    @functools.wraps(method)
    def transform(self: Transformer, X: Data | None = None, *args: Any, **kwargs: Any) -> Rows:
        return method(self, X, *args, **kwargs)

    return transform


# scikit-learn's wrapper requires X, which `transform(y=...)` leaves out.
SklearnTransformer.transform = _make_x_optional(SklearnTransformer.transform)


class CCA(SklearnTransformer, cca.CCA): ...


class SparseCCA(SklearnTransformer, cca.SparseCCA): ...


class KernelCCA(SklearnTransformer, cca_variants.KernelCCA): ...


class MultiCCA(SklearnTransformer, cca_variants.MultiCCA): ...


class PCA(SklearnTransformer, pca.PCA): ...


class PLSRegression(SklearnTransformer, pls.PLSRegression): ...


class SparsePLS(SklearnTransformer, pls.SparsePLS): ...


class PLSCanonical(SklearnTransformer, pls.PLSCanonical):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # it is symmetric, and not designed to predict
        return tags


class PLSSVD(SklearnTransformer, pls.PLSSVD): ...


class LinearRegression(Estimator, regression.LinearRegression): ...


class Ridge(Estimator, regression.Ridge): ...


class PCR(SklearnTransformer, regression.PCR): ...


class RDA(SklearnTransformer, regression.RDA): ...
