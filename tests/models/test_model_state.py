"""What a model keeps from one call to the next: signs, options, and scikit-learn's habits."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_close, assert_close_up_to_sign, correlated, write_parquet
from sklearn import cross_decomposition, linear_model
from sklearn.base import clone

import streamcca as sc


def generate_rotating_batches(rng, n_batches=24):
    """Batches whose leading direction, shared by X and y, makes half a turn."""
    for angle in np.linspace(0, np.pi, n_batches):
        factor = rng.standard_normal((200, 1))
        rows = factor * [np.cos(angle), np.sin(angle), 1, 0.5] + 0.2 * rng.standard_normal((200, 4))
        yield pd.DataFrame(rows, columns=["x0", "x1", "y0", "y1"])


def split_views(rows):
    return rows[["x0", "x1"]], rows[["y0", "y1"]]


def compute_first_scores(model, rows):
    return model.transform(split_views(rows)[0])[:, 0]


@pytest.mark.parametrize(
    "model",
    [sc.PCA(1), sc.CCA(1, ridge=1, scale=False), sc.PLSSVD(1, scale=False), sc.PCR(1), sc.RDA(1)],
    ids=repr,
)
def test_partial_fit_preserves_signs_of_rotating_component(model, rng):
    for batch in generate_rotating_batches(rng):
        before = compute_first_scores(model, batch) if hasattr(model, "n_features_in_") else None
        model.partial_fit(*split_views(batch), decay=0.05)
        assert before is None or np.corrcoef(before, compute_first_scores(model, batch))[0, 1] > 0.9
    fresh = clone(model).fit_stats(model.stats_)
    if not isinstance(model, sc.RDA):  # whose rule looks at y, which does not turn
        assert_close(compute_first_scores(model, batch), -compute_first_scores(fresh, batch))
    assert_close(model.fit_stats(model.stats_).transform(batch), fresh.transform(batch))


def test_save_and_update_preserve_signs(rng, tmp_path):
    path, directory, directions = tmp_path / "m", tmp_path / "d", []
    for day, batch in enumerate(generate_rotating_batches(rng)):
        write_parquet(directory / f"{day}.parquet", split_views(batch)[0].assign(day=day))
        if not day:
            sc.PCA(1).fit_stats(sc.scan(directory, by="day")).save(path)
        updated = sc.update(path, directory, keep_groups=1)
        directions.append(sc.load(path).components_[0])
        assert np.array_equal(updated.components_[0], directions[-1])
    assert (np.sum(np.multiply(directions[1:], directions[:-1]), axis=1) > 0.9).all()
    assert directions[-1][0] < -0.9
    assert sc.load(path).partial_fit(batch).components_[0, 0] < -0.9


def test_partial_fit_without_read_has_signs_of_fresh_fit(rng):
    model = sc.PCA(1)
    for batch in generate_rotating_batches(rng):
        model.partial_fit(split_views(batch)[0], decay=0.05)
    assert model.components_[0, 0] > 0.9


def test_partial_fit_preserves_signs_with_new_level(rng):
    rows = pd.DataFrame({"a": rng.standard_normal(300), "kind": ["c", "d", "b"] * 100})
    rows["y"] = rows.a + 5 * (rows.kind == "c") + 0.1 * rng.standard_normal(300)
    early, late = (sc.read(rows[(rows.kind == "b") == is_late]) for is_late in (False, True))
    model = sc.PLSSVD(1).fit(early[["kind", "a"]], early["y"])
    before = model.x_weights_[0, 0]
    assert model.partial_fit(late[["kind", "a"]], late["y"]).x_weights_[1, 0] * before > 0


@pytest.mark.parametrize("options", [{"whiten": True}, {"n_components": 1}, {"scale": True}])
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
def test_set_params_acts_alike_before_and_after_saving(options, first, frame, tmp_path):
    model = getattr(sc.PCA(2), first)(frame[:300])
    model.save(tmp_path / "before")
    model.set_params(**options).save(tmp_path / "after")
    models = model, sc.load(tmp_path / "after"), sc.load(tmp_path / "before").set_params(**options)
    fitted = sc.PCA(2, whiten="whiten" in options).fit(frame[:300])
    refitted = clone(model).fit(frame)
    for each in models:
        assert each.get_params() == model.get_params()
        assert each.summary() == fitted.summary()
        assert_close(each.transform(frame), fitted.transform(frame))
        each.partial_fit(frame[300:])
        assert_close_up_to_sign(each.transform(frame), refitted.transform(frame))


def test_update_applies_pending_options(frame, tmp_path):
    write_parquet(tmp_path / "d/1.parquet", frame[:300])
    sc.PCA(2).fit(tmp_path / "d").set_params(n_components=3).save(tmp_path / "m")
    write_parquet(tmp_path / "d/2.parquet", frame[300:])
    assert sc.update(tmp_path / "m", tmp_path / "d").n_components_ == 3


def test_partial_fit_with_bad_option_keeps_model(frame):
    model = sc.PCA(2).fit(frame)
    with pytest.raises(sc.InputError, match="too many"):
        model.set_params(n_components=8).partial_fit(frame)
    assert (model.n_rows_, model.n_components_) == (600, 2)


def test_fit_ignores_user_attributes(frame, tmp_path):
    model = sc.Ridge()
    model.owner = object()
    model.fit(frame.filter(like="x"), frame.y0).save(tmp_path / "m")
    assert sc.load(tmp_path / "m").summary() == model.summary()
    stats = sc.scan(frame, folds=3)
    assert sc.cross_validate(model, stats, {"alpha": [1, 1e9]}).best_params_ == {"alpha": 1}


def test_fit_accepts_sklearn_options(frame, tmp_path):
    X, y = frame.filter(like="x"), frame.y0
    options = {"fit_intercept": True, "random_state": np.random.RandomState(0)}
    ours, theirs = (kind(50, **options).fit(X, y, 2.5) for kind in (sc.Ridge, linear_model.Ridge))
    assert_close(ours.coef_, theirs.coef_)
    assert_close(ours.score(X, y, 3), theirs.score(X, y))
    ours.save(tmp_path / "m")
    assert sc.load(tmp_path / "m").partial_fit(X, y, 2).n_samples_seen_ == 1200
    assert_close(sc.PCA(2, random_state=1).fit(X).components_, sc.PCA(2).fit(X).components_)
    with pytest.raises(sc.InputError, match="always fits an intercept"):
        sc.LinearRegression(fit_intercept=False).fit(X, y)


@pytest.mark.parametrize("scale", [True, False])
def test_cca_weights_equal_sklearn(scale):
    X, Y = np.split(correlated(500, 7) * np.arange(1, 8), [4], axis=1)
    theirs = cross_decomposition.CCA(3, scale=scale, tol=1e-22, max_iter=50_000).fit(X, Y)
    ours = sc.CCA(3, scale=scale).fit(X, Y)
    assert_close_up_to_sign(ours.x_weights_, theirs.x_weights_, 1e-7)
    assert_close_up_to_sign(ours.y_weights_, theirs.y_weights_, 1e-7)


def test_load_restores_wide_model_of_version_1(tmp_path):
    values = np.sin(np.arange(12 * 40.0).reshape(12, 40) ** 2)
    expected = sc.CCA(2, ridge=(0.5, 0.1)).fit(values[:, :30], values[:, 30:])
    sc.load(ROOT / "tests/formats/1.wide-cca.model").save(tmp_path / "again")
    model = sc.load(tmp_path / "again")
    assert repr(model) == repr(expected) and "wide solver" in model.summary()
    assert_close(model.transform(values[:, :30]), expected.transform(values[:, :30]))
    assert_close(model.coef_, expected.coef_)
