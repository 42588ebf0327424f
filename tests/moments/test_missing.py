"""missing="mean" and "pairwise", and na_values, against pandas on the same rows."""

import itertools
import warnings

import hypothesis
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, correlated, qr_cca, write_parquet, write_parts, write_zarr
from hypothesis import strategies as st
from scipy import sparse

import streamcca as sc

RULES = ["mean", "pairwise"]


def mask_randomly(frame, share=0.1, seed=1):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < share)


def assert_matches_pandas(stats, frame, rule, tolerance=1e-11):
    centered = frame - frame.median()  # so that pandas loses no digits itself
    expected = centered.fillna(centered.mean()).cov() if rule == "mean" else centered.cov()
    assert (stats.n_rows, stats.n_dropped) == (len(frame), 0)
    np.testing.assert_allclose(stats.cov(), expected, rtol=0, atol=tolerance * expected.max().max())
    np.testing.assert_allclose(stats.mean(), frame.mean(), rtol=tolerance / 100)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("offset", [0, 1e8])
def test_scan_matches_pandas(frame, tmp_path, small_tasks, rule, offset):
    frame = mask_randomly(frame + offset)
    frame.loc[:250, "x1"] = np.nan  # whole blocks, and a whole file, without a value
    frame["y2"] = frame["y2"].fillna(offset)
    directory = write_parts(tmp_path / "data", frame, 4, row_group_size=50)
    frame.to_csv(tmp_path / "data.csv", index=False, float_format="%.17g")
    stored = write_zarr(tmp_path / "data.zarr", frame, chunks=(64, 3))
    for data in (
        frame,
        directory,
        tmp_path / "data.csv",
        stored,
        sparse.csr_array(frame.to_numpy()),
    ):
        assert_matches_pandas(sc.scan(data, missing=rule), frame, rule)


@hypothesis.given(
    st.sampled_from(RULES),
    st.lists(st.integers(0, 40), max_size=4),
    st.floats(0, 0.6),
    st.integers(0, 99),
)
def test_stats_addition_is_exact_for_any_split(rule, split_offsets, share, seed):
    frame = mask_randomly(
        pd.DataFrame(correlated(40, 4, seed, 1e6), columns=[*"abcd"]), share, seed
    )
    edges = sorted({0, *split_offsets, 40})
    parts = [sc.scan(frame[a:b], missing=rule) for a, b in itertools.pairwise(edges)]
    assert_matches_pandas(sum(parts[::-1]), frame, rule)


def test_scan_many_columns_with_few_missing_values():
    frame = mask_randomly(pd.DataFrame(correlated(400, 1001, offset=1e6)), 0.04)
    frame[3] = np.nan
    assert_matches_pandas(sc.scan(frame, missing="pairwise"), frame, "pairwise")


@pytest.mark.parametrize("rule", RULES)
def test_scan_merges_low_rank_and_imputed_rows(rule):
    frame = pd.DataFrame(correlated(60, 1001))
    frame[40:] = mask_randomly(frame[40:], 0.01)
    assert_matches_pandas(sc.scan(frame, missing=rule), frame, rule)


@pytest.mark.parametrize("rule", RULES)
def test_scan_imputes_group_means(frame, small_tasks, rule):
    keys = np.arange(len(frame)) % 3
    frame = mask_randomly(frame + 1e7 * keys[:, None])
    stats = sc.scan(frame, by=keys, missing=rule)
    for key in range(3):
        assert_matches_pandas(stats.group(key), frame[keys == key], rule)
    assert_matches_pandas(stats, frame, rule)


@pytest.mark.parametrize("rule", RULES)
def test_scan_counts_weights_as_rows(frame, small_tasks, rng, rule):
    frame, weights = mask_randomly(frame), rng.integers(0, 4, len(frame))
    repeated = frame.loc[frame.index.repeat(weights)]
    expected = repeated.fillna(repeated.mean()) if rule == "mean" else repeated
    assert_close(sc.scan(frame, weights=weights, missing=rule).cov(), expected.cov())


@pytest.mark.parametrize("rule", RULES)
def test_scan_adds_levels_and_drops_unlabeled_rows(frame, small_tasks, rule):
    data = mask_randomly(frame[["x0", "x1"]]).assign(site=np.repeat([*"abc"], 200))
    data.loc[5, "site"] = None
    stats = sc.scan(sc.read(data)[["x0", "site", "x1"]], missing=rule)
    coded = pd.get_dummies(data.drop(5), prefix_sep="=", dtype=float)[stats.columns]
    assert stats.n_dropped == 1
    assert_close(stats.cov(), (coded.fillna(coded.mean()) if rule == "mean" else coded).cov())


def test_scan_constant_and_empty_columns(frame):
    data = mask_randomly(frame[["x0"]].assign(constant=0.1)).assign(empty=np.nan)
    stats = sc.scan(data, missing="mean")
    assert not stats.cov().to_numpy()[1:].any()
    assert stats.mean().isna().tolist() == [False, False, True]
    assert sc.scan(data, missing="pairwise").cov().isna().equals(data.cov().isna())
    with pytest.raises(sc.InputError, match=r"Fewer than 2 rows have 'empty'.*'mean'"):
        sc.PCA(1, missing="pairwise").fit(data)


@pytest.mark.parametrize("rule", RULES)
def test_fit_and_transform_reject_infinity(frame, rule):
    frame = mask_randomly(frame)
    model = sc.PCA(2, missing=rule).fit(frame)
    frame.loc[7, ["x0", "y1"]] = np.nan, np.inf
    for use in (model.transform, model.fit):
        with pytest.raises(sc.InputError, match=r"'y1', row 7 .* infinity"):
            use(frame)


@pytest.mark.parametrize("rule", RULES)
def test_update_and_partial_fit_apply_missing_rule(frame, tmp_path, rule):
    frame = pd.concat([frame[:200], mask_randomly(frame[200:])])
    path, model = tmp_path / "live.stats", sc.PCA(2, missing=rule)
    for index, start in enumerate(range(0, 600, 200)):
        write_parquet(tmp_path / f"data/{index}.parquet", frame[start : start + 200])
        sc.update(path, tmp_path / "data", **({} if index else {"missing": rule, "folds": 3}))
        assert_matches_pandas(sc.load(path), frame[: start + 200], rule)
        assert_matches_pandas(
            model.partial_fit(frame[start : start + 200]).stats_, frame[: start + 200], rule
        )


@pytest.mark.parametrize("rule", RULES)
def test_predict_imputes_training_means(frame, tmp_path, rule):
    frame = mask_randomly(frame)
    data, filled = sc.read(write_parts(tmp_path / "data", frame, 2)), frame.fillna(frame.mean())
    stats = sc.scan(data["x*"], data["y*"], missing=rule)
    sc.PLSRegression(2).fit_stats(stats).save(tmp_path / "a.model")
    model = sc.load(tmp_path / "a.model")
    expected = model.predict(filled)
    assert_close(model.predict(frame), expected)
    assert_close(model.predict(data).compute(), expected)
    assert_close(model.predict(sparse.csr_array(frame.to_numpy()[:, :4])), expected)
    assert_close(model.diagnostics(frame), model.diagnostics(filled))
    assert model.score(frame) == pytest.approx(model.score(filled))
    model.predict_to(tmp_path / "out.parquet", data)
    assert_close(pd.read_parquet(tmp_path / "out.parquet"), expected)


def test_cca_with_mean_imputation_matches_imputed_rows(frame):
    frame = mask_randomly(frame)
    filled, X, y = frame.fillna(frame.mean()), ["x0", "x1", "x2"], ["y0", "y1"]
    model = sc.CCA(missing="mean").fit(frame[X], frame[y])
    assert_close(model.correlations_, qr_cca(filled[X], filled[y])[0])
    assert np.isnan(model.p_values_).all()
    assert_close(model.summary()["missing_values"]["share"], frame[X + y].isna().mean())
    assert "withheld: some values are missing" in model.summary()
    from_pairwise = sc.CCA(missing="mean").fit_stats(sc.scan(frame, missing="pairwise"), X, y)
    assert_close(from_pairwise.correlations_, model.correlations_)
    assert not np.isnan(sc.CCA(missing="mean").fit(filled[X], filled[y]).p_values_).any()


@pytest.mark.parametrize("rule", RULES)
def test_cross_validate_imputes_from_training_folds(frame, rule):
    keys = np.arange(len(frame)) % 4
    frame = mask_randomly(frame + keys[:, None])
    frame.loc[keys == 2, "x3"] = np.nan
    press = 0
    for key in range(4):
        train = frame[keys != key]
        test = frame[keys == key].fillna(train.mean())
        cov = (train.fillna(train.mean()) if rule == "mean" else train).cov().to_numpy()
        slopes = np.linalg.solve(cov[:4, :4] + 300 * np.eye(4) / (len(train) - 1), cov[:4, 4:])
        centered = (test - train.mean()).to_numpy()
        press += ((centered[:, 4:] - centered[:, :4] @ slopes) ** 2).sum(axis=0)
    stats = sc.scan(frame, by=keys, missing=rule)
    assert_close(sc.cross_validate(sc.Ridge(300), stats, x="x*", y="y*").press_.iloc[0], press)


def test_bootstrap_resamples_pairwise_covariances(frame):
    stats = sc.scan(mask_randomly(frame, 0.3), folds=20, missing="pairwise")
    intervals = sc.bootstrap(sc.PCA(1), stats, n_resamples=40)
    low, high = intervals.low["explained_variance"], intervals.high["explained_variance"]
    assert (low + high) / 2 == pytest.approx(np.linalg.eigvalsh(stats.cov())[-1], rel=0.05)


def generate_indefinite_rows(rng):
    """Each pair of columns has rows of its own, in which a ≈ b, b ≈ c and c ≈ −a."""
    rows = np.full((300, 3), np.nan)
    for third, (first, second, sign) in enumerate([(0, 1, 1), (1, 2, 1), (2, 0, -1)]):
        shared, span = rng.standard_normal(100), slice(100 * third, 100 * third + 100)
        rows[span, first], rows[span, second] = shared, sign * shared + rng.standard_normal(100) / 2
    return rows


@pytest.mark.parametrize("kind", [sc.CCA, sc.RDA, sc.LinearRegression])
def test_fit_does_not_invert_indefinite_covariance(rng, kind):
    rows = generate_indefinite_rows(rng)
    with pytest.raises(sc.InputError, match=r"not positive definite.*'mean'.*ridge"):
        kind(missing="pairwise").fit(rows[:, :2], rows[:, 2:])
    assert sc.PCA(2, missing="pairwise").fit(rows).explained_variance_.min() > 0


def test_cca_rejects_indefinite_pairwise_covariance():
    rejected_count = fitted_count = 0
    for seed, ridge in itertools.product(range(12), [0, 1e-6, 0.03, 0.3, 3]):
        rows = mask_randomly(
            pd.DataFrame(np.random.default_rng(seed).standard_normal((150, 16))), 0.6, seed
        )
        if np.linalg.eigvalsh(rows.cov())[0] < 0:
            try:
                model = sc.CCA(ridge=ridge, missing="pairwise").fit(
                    rows.iloc[:, :8], rows.iloc[:, 8:]
                )
            except sc.InputError as error:
                assert "ridge" in str(error) and "'mean'" in str(error)
                rejected_count += 1
            else:
                assert ridge and model.correlations_.max() < 0.97
                fitted_count += 1
    assert rejected_count > 12 and fitted_count > 5


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_scan_treats_absent_column_as_missing(frame, tmp_path, suffix):
    parts = [frame[start : start + 10] for start in range(0, 600, 10)]
    parts = [part if index == 31 else part.drop(columns="x2") for index, part in enumerate(parts)]
    parts[-1] = parts[-1].drop(columns="x0")
    (directory := tmp_path / "data").mkdir()
    for index, part in enumerate(parts):
        if index == 59:
            sc.update(tmp_path / "live.stats", directory, missing="mean")
        getattr(part, f"to_{suffix}")(directory / f"{index}.{suffix}", index=False)
    whole, stats = pd.concat(parts), sc.scan(directory, missing="pairwise")
    assert_matches_pandas(stats, whole[stats.columns], "pairwise")
    assert len(stats.columns) == 7
    with warnings.catch_warnings(action="ignore", category=sc.DataWarning):
        updated = sc.update(tmp_path / "live.stats", directory)
    assert_matches_pandas(updated, whole[updated.columns], "mean")
    with pytest.raises(sc.InputError, match="has no column"):
        sc.scan(directory, missing="drop")


def test_read_na_values_in_every_format(frame, tmp_path):
    frame = mask_randomly(frame)
    with_sentinels = frame.fillna({"x0": -999.9, "x1": -1}).fillna(-999.9)
    with_sentinels.to_csv(tmp_path / "a.csv", index=False)
    stored = (
        write_parquet(tmp_path / "a.parquet", with_sentinels),
        write_zarr(tmp_path / "a.zarr", with_sentinels),
    )
    for data in (
        with_sentinels,
        tmp_path / "a.csv",
        *stored,
        sparse.csr_array(with_sentinels.to_numpy()),
    ):
        source = sc.read(data, na_values=[-999.9, -1])
        assert_matches_pandas(sc.scan(source, missing="mean"), frame, "mean")
    float32_source = sc.read(with_sentinels.astype("f4"), na_values=["-999.9", -1, 1e300])
    assert_matches_pandas(
        sc.scan(float32_source, missing="pairwise"),
        frame.astype("f4").astype(float),
        "pairwise",
        1e-6,
    )
    sc.PCA(2, missing="mean").fit(sc.read(with_sentinels, na_values=[-999.9, -1])).save(
        tmp_path / "m"
    )
    model = sc.load(tmp_path / "m")
    assert_close(model.transform(with_sentinels), model.transform(frame))
    assert_close(model.partial_fit(with_sentinels.to_numpy()).mean_, frame.mean())


def test_read_na_values_in_integers_labels_and_weights():
    data = pd.DataFrame({"n": [1, -9, 3, 5, 7], "site": [*"ab?ab"], "w": [1, 1, 1, -9, 1]})
    source = sc.read(pd.concat([data, data[::4]]), na_values=[-9, "?"])
    stats = sc.scan(source["n"], by="site", weights="w", missing="drop")
    assert (stats.groups, stats.n_dropped, stats.mean().tolist()) == (["a", "b"], 3, [4])
    with pytest.raises(sc.InputError, match=r"'n', row 1 .* missing value"):
        sc.scan(source["n"])


def test_read_text_na_values_in_csv(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1,n.d.\nn.d.,4\n3,8\n5,6\n")
    model = sc.PCA(1, missing="mean").fit(sc.read(path, na_values="n.d."))
    assert model.mean_.tolist() == [3, 6]
    assert np.isfinite(model.transform(path).compute()).all()


def test_cli_scan_with_missing_and_na_values(frame, tmp_path, cli):
    frame = mask_randomly(frame)
    path = write_parquet(tmp_path / "a.parquet", frame.fillna(-999))
    options = "--missing", "pairwise", "--na-values=-999", "-o", tmp_path / "a.stats"
    assert cli("scan", path, *options)[0] == 0
    assert_matches_pandas(sc.load(tmp_path / "a.stats"), frame, "pairwise")
    assert "Missing values" in cli("pca", tmp_path / "a.stats")[1]
