"""Results from R and NIST, and Parquet files from other writers, kept beside the repository."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from helpers import SHARED, write_parquet

import streamcca as sc

CHECKS = [
    pytest.param(path.parent, check, id=f"{path.parent.name}-{check['id']}")
    for path in sorted(SHARED.glob("reference/*/expected.json"))
    for check in json.loads(path.read_text())["checks"]
    if check["options"].get("method") != "simpls"
]
SAMPLES = [
    pytest.param(path, id=path.name) for path in sorted(SHARED.glob("parquet-samples/*.parquet"))
]
SIGNED = ("x_coef", "components", "x_weights", "y_axes", "y_coef", "x_loadings", "y_loadings")
SIGNED += ("x_cross_loadings", "y_cross_loadings", "x_scores_head", "y_scores_head")
SIGNED += ("scores_head", "lda_scaling")
EMPTY_IS_MISSING = pyarrow.csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
BY_ELEMENT = ("variances", "wilks_f", "wilks_p", "pillai", "hotelling_lawley", "roy", "f")


class Case:
    def __init__(self, directory, check, tmp_path):
        self.options = options = check["options"]
        self.x, self.y, self.k = check["x"], check["y"], options.get("n_components")
        rows = pyarrow.csv.read_csv(
            directory / "data.csv", convert_options=EMPTY_IS_MISSING
        ).to_pandas()
        rows = rows.dropna() if options["rows"] == "complete_all" else rows
        self.data = sc.read(
            write_parquet(tmp_path / "data.parquet", rows),
            categorical=options.get("categorical", ()),
        )
        self.rows = rows.dropna(subset=self.x + self.y + options.get("covariates", []))

    def fit(self, model):
        y = self.data[self.y] if self.y else None
        return model.set_params(missing="drop").fit(
            self.data[self.x],
            y,
            self.options.get("weights"),
            covariates=self.options.get("covariates"),
        )


def cca(case):
    model = case.fit(sc.CCA(case.k, ridge=case.options.get("ridge", 0), scale=False))
    names = (
        "correlations",
        "regularized_correlations",
        "x_coef",
        "y_coef",
        "x_loadings",
        "y_loadings",
    )
    names += ("x_cross_loadings", "y_cross_loadings", "x_redundancy", "y_redundancy")
    actual_values = {name: getattr(model, f"{name}_") for name in names}
    actual_values["score_correlations"] = r = model.correlations_
    head = case.rows.head()
    actual_values["x_scores_head"], actual_values["y_scores_head"] = model.transform(head, head)
    tables = model.summary().tables
    if "ridge" not in case.options:
        actual_values |= {
            f"wilks_{name}": column for name, column in tables["sequential_Wilks_tests"].items()
        }
        actual_values |= {
            name.lower().replace("-", "_"): row for name, row in tables["overall_tests"].iterrows()
        }
    n, n_groups = model.n_rows_, len(r) + 1
    actual_values["lda_scaling"] = model.x_coef_ / np.sqrt((1 - r**2) * (n - 1) / (n - n_groups))
    actual_values["lda_proportion_of_trace"] = r**2 / (1 - r**2) / (r**2 / (1 - r**2)).sum()
    return model, actual_values


def pca(case):
    model = case.fit(sc.PCA(case.k, scale=case.options["scale"]))
    return model, {
        "mean": model.mean_,
        "variances": model.explained_variance_,
        "variance_ratio": model.explained_variance_ratio_,
        "components": model.components_.T,
        "scores_head": model.transform(case.rows.head()),
    }


def pls(case):
    scale = "x" if case.options["scale"] else False
    models = [case.fit(sc.PLSRegression(k, scale=scale)) for k in range(1, case.k + 1)]
    model, actual = models[-1], case.rows[case.y].to_numpy()
    errors = [((each.predict(case.rows) - actual) ** 2).mean(axis=0) for each in models]
    return model, {
        "coef": [each.coef_.T for each in models],
        "intercept": [each.intercept_ for each in models],
        "r2": 1 - errors / actual.var(axis=0),
        "x_variance_ratio": model.x_explained_variance_ratio_,
        "fitted_head": model.predict(case.rows.head()),
        "x_weights": model.x_weights_,
        "x_loadings": model.x_loadings_,
    }


def pls_cv(case):
    stats = sc.scan(case.data[case.x], case.data[case.y], by=np.array(case.options["fold_ids"]))
    model = sc.PLSRegression(scale="x" if case.options["scale"] else False)
    result = sc.cross_validate(model, stats, {"n_components": range(1, case.k + 1)})
    press = result.press_.to_numpy()
    np.testing.assert_allclose(result.results_["rmse"], np.sqrt(press.mean(axis=1) / stats.n_rows))
    return result.best_estimator_, {"press": press, "rmsep": np.sqrt(press / stats.n_rows)}


def ols(case):
    model = case.fit(sc.LinearRegression())
    names = (
        "coef",
        "coef_se",
        "coef_p",
        "intercept",
        "intercept_se",
        "residual_sd",
        "r2",
        "adj_r2",
        "f",
        "df_residual",
    )
    return model, {name: np.transpose(getattr(model, f"{name}_")) for name in names}


def rda(case):
    model = case.fit(sc.RDA(case.k, scale=case.options["scale"]))
    kinds = ("total", "constrained", "residual", "conditional")
    return model, {f"{kind}_inertia": getattr(model, f"{kind}_variance_") for kind in kinds} | {
        "eigenvalues": model.explained_variance_,
        "y_axes": model.y_axes_,
        "residual_eigenvalues": model.residual_eigenvalues_[:5],
        "r2": model.constrained_share_,
        "adj_r2": model.adj_r2_,
        "f": model.f_,
    }


@pytest.mark.skipif(not CHECKS, reason="../shared/reference is absent")
@pytest.mark.parametrize(("directory", "check"), CHECKS)
def test_models_agree_with_r_and_nist(directory, check, tmp_path):
    case = Case(directory, check, tmp_path)
    model, actual_values = {f.__name__: f for f in (cca, pca, pls, pls_cv, ols, rda)}[
        check["kind"]
    ](case)
    actual_values |= {"n": model.n_rows_, "weight_sum": model.stats_.weight_sum}
    expected = {name: np.array(value, float) for name, value in check["expected"].items()}
    first = next((name for name in SIGNED if name in expected), None)
    signs = np.sign((actual_values[first] * expected[first]).sum(axis=0)) if first else 1
    tolerance = 1e-5 if case.options.get("certified") else 1e-8
    for name, expected_value in expected.items():
        actual = np.asarray(actual_values[name], float) * (signs if name in SIGNED else 1)
        assert actual.shape == expected_value.shape, name
        if check["kind"] == "ols" or name in BY_ELEMENT:
            bound = tolerance * np.abs(expected_value)
        elif name in SIGNED:
            bound = tolerance * np.abs(expected_value).max(axis=0)
        else:
            bound = tolerance * np.abs(expected_value).max(
                axis=(1, 2) if name == "coef" else None, keepdims=True
            )
        at_zero = (
            1e-7 * case.rows[case.y].std().max() if case.options.get("certified") else tolerance
        )
        assert (
            np.abs(actual - expected_value) <= np.where(expected_value == 0, at_zero, bound)
        ).all(), name


@pytest.mark.skipif(not SAMPLES, reason="../shared/parquet-samples is absent")
@pytest.mark.parametrize("path", SAMPLES)
def test_scan_reads_parquet_of_other_writers(path):
    table = pq.read_table(path)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    names = [field.name for field in table.schema if any(kind(field.type) for kind in kinds)]
    values = np.column_stack(
        [table[name].cast(pa.float64(), safe=False).to_numpy() for name in names]
    )
    complete = values[~np.isnan(values).any(axis=1)]
    if len(complete) < len(values):
        with pytest.raises(sc.InputError, match="missing value"):
            sc.scan(path)
    stats = sc.scan(path, missing="drop")
    assert (stats.columns, stats.n_dropped) == (names, len(values) - len(complete))
    if len(complete) < 2:
        with pytest.raises(sc.InputError, match="Too few rows"):
            stats.cov()
        return
    expected = np.cov(complete - complete[0], rowvar=False)
    spread = np.sqrt(expected.diagonal())
    assert (np.abs(stats.cov().to_numpy() - expected) <= 1e-10 * np.outer(spread, spread)).all()
