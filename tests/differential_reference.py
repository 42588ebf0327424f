"""What the docs promise for a case of the differential test, in plain NumPy and pandas."""

import dataclasses

import numpy as np
import pandas as pd
from differential_cases import CLIP_BOUNDS, FILTER, Y_COLUMNS

COMPONENT_COUNT, CCA_RIDGE, RIDGE_ALPHA = 2, 0.3, 5.0


@dataclasses.dataclass
class Features:
    """The rows that pass the filter, after the steps and lags. All share one index."""

    views: dict  # by role: a frame
    covariates: pd.DataFrame  # one-hot coded, with NaN throughout for a missing level
    weights: pd.Series
    groups: pd.Series
    has_predecessor: pd.Series

    def join_columns(self):
        return pd.concat([*self.views.values(), self.covariates], axis=1)


def apply_step(case, x):
    if case.step == "clip":
        return x.clip(*(CLIP_BOUNDS + case.offset))
    if case.step == "normalize":
        return 100 * x.div(x.sum(axis=1, skipna=False), axis=0)
    if case.step == "snv":
        return x.sub(x.mean(axis=1, skipna=False), axis=0).div(x.std(axis=1), axis=0)
    return getattr(np, case.step)(x) if case.step else x


def prepare_features(case, rows):
    rows = rows.query(FILTER) if case.has_filter else rows
    x = apply_step(case, rows[case.x_columns])
    series = {"per_file": rows["file"], "within": rows["g"], None: 0 * rows["file"]}[case.lag_scope]
    if case.lags:
        lagged = [x.groupby(series).shift(lag).add_suffix(f".{lag}") for lag in case.lags]
        x = pd.concat(lagged, axis=1)
    names = case.covariate_names
    covariates = rows[["z"] if "z" in names else []]
    if "site" in names:
        indicators = pd.get_dummies(rows["site"], prefix="site", dtype=float)
        covariates = covariates.join(indicators.mask(rows["site"].isna(), axis=0))
    views = {"x": x, "y": rows[Y_COLUMNS]}
    return Features(
        views={role: views[role] for role in case.covariates_by_view},
        covariates=covariates,
        weights=rows["w"] if case.weights else pd.Series(1.0, rows.index),
        groups=rows["g"],
        has_predecessor=rows.groupby(series).cumcount() >= max(case.lags, default=0),
    )


def select_rows(case, features, uses_groups=False):
    """Return the mask of the rows that count, and the number of rows that are dropped."""
    required = [features.covariates, features.weights]
    if uses_groups:
        required.append(features.groups)
    if case.missing in ("error", "drop"):
        required += features.views.values()
    is_complete = ~np.isnan(np.column_stack(required)).any(axis=1)
    dropped_count = int((features.has_predecessor & ~is_complete).sum())
    return features.has_predecessor & is_complete, dropped_count


def compute_moments(values, weights, missing):
    """Return the means and covariances. Weights are halves, so each row is repeated 2w times."""
    repeated = pd.DataFrame(np.repeat(values.to_numpy(), (2 * weights).astype(int), axis=0))
    means = repeated.mean()
    means += (repeated - means).mean()  # the first sum rounds at large offsets
    centered = repeated - means
    if missing != "pairwise":
        centered = centered.fillna(0)
    is_present = centered.notna().to_numpy(float)
    counts = is_present.T @ is_present
    counts[counts <= 2] = np.nan
    return means.to_numpy(), centered.cov().to_numpy() * (counts - 1) / (counts - 2)


def needs_predictions(case, features, is_counted):
    """Whether missing values are predicted from the covariates, which statistics cannot do."""
    if not case.covariates or case.missing in ("error", "drop"):
        return False
    is_used = is_counted & (features.weights > 0)
    counts = [view[is_used].isna().any().sum() for view in features.views.values()]
    if case.missing == "pairwise":
        return any(counts)
    return bool(counts[0] > 1) if case.model == "PCA" else all(counts)


def regress_columns(values, design, weights):
    """Return weighted least-squares fits of all rows, each column from the rows that have it."""
    fitted = np.empty(values.shape)
    is_usable = ~np.isnan(values) & (weights > 0)[:, None]
    patterns, pattern_indices = np.unique(is_usable, axis=1, return_inverse=True)
    for index, rows in enumerate(patterns.T):
        columns, roots = pattern_indices.ravel() == index, np.sqrt(weights[rows])[:, None]
        origin = values[rows][0, columns]
        targets = (values[rows][:, columns] - origin) * roots
        fitted[:, columns] = design @ np.linalg.lstsq(design[rows] * roots, targets)[0] + origin
    return fitted


@dataclasses.dataclass
class Problem:
    cov: np.ndarray  # of the views' residuals
    weight_sum: float
    x_residuals: np.ndarray  # of all rows, as `transform` sees them
    y_baseline: np.ndarray | None  # what the covariates alone predict


def build_problem(case, features):
    is_counted, _ = select_rows(case, features)
    weights = features.weights.where(is_counted, 0).to_numpy()
    is_predicted = needs_predictions(case, features, is_counted)
    residuals, baselines = {}, {}
    for role, view in features.views.items():
        covariates = features.covariates.loc[
            :, [name.split("_")[0] in case.covariates_by_view[role] for name in features.covariates]
        ]
        design, values = np.column_stack([np.ones(len(view)), covariates]), view.to_numpy()
        if case.missing == "mean" and not is_predicted:
            values = np.where(
                np.isnan(values), regress_columns(values, design[:, :1], weights), view
            )
        baselines[role] = regress_columns(values, design, weights)
        residuals[role] = values - baselines[role]
    joined = pd.DataFrame(np.column_stack(list(residuals.values())))
    # Predicted values have the residual 0, and the residuals are not centered again for each pair.
    _, cov = compute_moments(joined, weights, "mean" if is_predicted else case.missing)
    if is_predicted and case.missing == "pairwise":
        is_present = joined.notna().to_numpy(float)
        cov *= (weights.sum() - 1) / (is_present.T * weights @ is_present - 1)
    x_residuals = features.views["x"].to_numpy() - baselines["x"]
    if case.missing in ("mean", "pairwise"):
        x_residuals = np.nan_to_num(x_residuals)
    is_scored = features.has_predecessor & features.covariates.notna().all(axis=1)
    x_residuals[~is_scored] = np.nan
    return Problem(cov, weights.sum(), x_residuals, baselines.get("y"))


def compute_inverse_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.sqrt(values)


@dataclasses.dataclass
class Solution:
    values: np.ndarray | None  # what the components maximize
    directions: np.ndarray  # (columns of X, k), as the model reports them
    outputs: np.ndarray  # scores, or the predictions of Ridge
    condition: float  # how much an error in the covariances grows in the directions


def solve_model(case, problem):
    width = problem.x_residuals.shape[1]
    if case.model == "Ridge":
        penalized = problem.cov[:width, :width] + RIDGE_ALPHA / (problem.weight_sum - 1) * np.eye(
            width
        )
        slopes = np.linalg.solve(penalized, problem.cov[:width, width:])
        predictions = problem.y_baseline + problem.x_residuals @ slopes
        return Solution(None, slopes, predictions, np.linalg.cond(penalized))
    scale = np.sqrt(problem.cov.diagonal()) if case.scale else np.ones(len(problem.cov))
    cov, condition = problem.cov / np.outer(scale, scale), 1.0
    if case.model == "PCA":
        values, vectors = np.linalg.eigh(cov)
        values, rotations = values[::-1], vectors[:, ::-1]
    elif case.model == "PLSSVD":
        rotations, values, _ = np.linalg.svd(cov[:width, width:], full_matrices=False)
    else:
        penalized = cov + CCA_RIDGE * np.eye(len(cov))
        x_root = compute_inverse_root(penalized[:width, :width])
        y_root = compute_inverse_root(penalized[width:, width:])
        left, values, _ = np.linalg.svd(x_root.T @ cov[:width, width:] @ y_root, False)
        rotations, condition = x_root @ left, np.sqrt(np.linalg.cond(penalized[:width, :width]))
    condition *= values[0] / -np.diff(values[: COMPONENT_COUNT + 1]).max()
    rotations = rotations[:, :COMPONENT_COUNT]
    coefficients = rotations / scale[:width, None]
    directions = coefficients if case.model == "CCA" else rotations
    scores = problem.x_residuals @ coefficients
    return Solution(values[:COMPONENT_COUNT], directions, scores, condition)
