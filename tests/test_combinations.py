"""The options of the data, crossed with what happens to the result next, against pandas."""

import json
import random
import shutil
from dataclasses import dataclass

import deltalake
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import assert_close, assert_close_up_to_sign, correlated, write_parquet

import streamcca as sc
from streamcca import config

X, Y = ["x0", "x1", "x2", "x3"], ["y0", "y1"]
N_ROWS, SENTINEL = 48, -999.0
STEPS = {
    "log()": (lambda x: x.log(), np.log),
    "snv()": (
        lambda x: x.snv(),
        lambda x: x.sub(x.mean(axis=1, skipna=False), axis=0).div(x.std(axis=1), axis=0),
    ),
}
LAGS = {"across": {}, "per_file": {"per_file": True}, "within": {"within": "subject"}}
COVARIATES = {"plain": "z", "by view": {"x": "z", "y": "w2"}, "dates": ["ts.hour", "ts"]}
GROUPS = {
    "by": {"by": "subject"},
    "period": {"by": "ts", "period": "W"},
    "window": {"by": "ts", "period": "W", "keep_groups": 3},
    "random folds": {"folds": 3},
    "subject folds": {"folds": 3, "fold_by": "subject"},
    "consecutive folds": {"folds": 3, "shuffle": False},
}
CHOICES = {
    "missing": ["error", "drop", "mean", "pairwise"],
    "sentinels": [False, True],
    "step": [None, *STEPS],
    "lag": [None, None, *LAGS],
    "category": [False, True],
    "weights": [None, "w"],
    "covariates": [None, *COVARIATES],
    "groups": [None, *GROUPS],
}


@dataclass(frozen=True)
class Case:
    missing: str = "error"
    sentinels: bool = False
    step: str | None = None
    lag: str | None = None
    category: bool = False
    weights: str | None = None
    covariates: str | None = None
    groups: str | None = None

    def __str__(self):
        return "-".join(n if v is True else v for n, v in vars(self).items() if v).replace(" ", "_")

    @property
    def has_category(self):
        return self.category and not (self.step or self.lag)  # which need numbers

    def list_incomplete_columns(self, number):
        """Beside covariates, as many as statistics accept. test_imputation.py has the others."""
        count = {"mean": 1, "pairwise": 0}.get(self.missing, 2) if self.covariates else 2
        return [X[number % 4], Y[number % 2]][:count]

    def rows(self, number, seed=0):
        """Return file `number` as stored, with its own level and its own incomplete column."""
        rng = np.random.default_rng([number, seed])
        ids = number * N_ROWS + np.arange(N_ROWS)
        rows = pd.DataFrame(correlated(N_ROWS, 8, 10 * seed + number, 50), ids, [*X, *Y, "z", "w2"])
        if self.missing != "error":
            for name in self.list_incomplete_columns(number):
                lost = [*rng.choice(ids, 2), ids[-1]]
                rows.loc[lost, name] = SENTINEL if self.sentinels else np.nan
        return rows.assign(
            id=ids,
            site=rng.choice(["a", "b", f"c{number}{seed}"], N_ROWS),
            subject=rng.integers(number, number + 4, N_ROWS),
            w=rng.integers(1, 4, N_ROWS),
            ts=pd.Timestamp("2024-01-01") + pd.to_timedelta(ids * 8, "h"),
        ).reset_index(drop=True)

    def views(self, data):
        data = sc.read(data, **({"na_values": [SENTINEL]} if self.sentinels else {}))
        x = data[[*X, "site"] if self.has_category else X]
        x = STEPS[self.step][0](x) if self.step else x
        return x.lag(2, **LAGS[self.lag]) if self.lag else x, data[Y]

    @property
    def options(self):
        sides = {"weights": self.weights, "covariates": COVARIATES.get(self.covariates)}
        return {"missing": self.missing, **sides, **GROUPS.get(self.groups, {})}

    def prepared(self, series):
        """By pandas, from lists of files that are each a series: the features and the rows."""
        if self.lag == "per_file":
            series = [[file] for files in series for file in files]
        parts = []
        for files in series:
            rows = pd.concat(files, ignore_index=True).replace(SENTINEL, np.nan)
            x = STEPS[self.step][1](rows[X]) if self.step else rows[X]
            x = x.assign(site=rows["site"]) if self.has_category else x
            rows["usable"] = True
            if self.lag:
                key = rows["subject"] * (self.lag == "within")
                x = x.groupby(key).shift(2).add_suffix(".lag2")
                rows["usable"] = rows.groupby(key).cumcount() >= 2
            parts.append((x, rows))
        x, rows = (pd.concat(each, ignore_index=True) for each in zip(*parts, strict=True))
        z = {
            "plain": rows[["z"]],
            "by view": rows[["z", "w2"]],
            "dates": pd.DataFrame(
                {
                    "ts.hour": rows["ts"].dt.hour.astype("category"),
                    "ts": (rows["ts"] - pd.Timestamp(0)) / pd.Timedelta(days=1),
                }
            ),
        }.get(self.covariates, rows[[]])
        features = pd.get_dummies(pd.concat([x, rows[Y], z], axis=1), prefix_sep="=", dtype=float)
        rows["usable"] &= features.notna().all(axis=1) | (self.missing != "drop")
        return features, rows

    def moments(self, features, rows):
        features = features.loc[rows.index.repeat(rows["w"] if self.weights else 1)]
        filled = features if self.missing == "pairwise" else features.fillna(features.mean())
        return features.mean(), filled.cov()

    def select_ingested(self, rows):
        """The rows of a scan, with their `key` where pandas can tell it."""
        weeks = rows["ts"].dt.to_period("W").astype(str)
        rows = rows.assign(key=rows["subject"] if self.groups == "by" else weeks)[rows["usable"]]
        latest = sorted(set(rows["key"]))[-3:]
        return rows[rows["key"].isin(latest)] if self.groups == "window" else rows

    def check(self, stats, *series):
        features, rows = self.prepared(series)
        rows = self.select_ingested(rows)
        used = [
            name for name in features if features.loc[rows.index, name].any() or "=" not in name
        ]
        assert sorted(stats.columns) == sorted(used)
        pairs = [(stats, rows)]
        if stats.groups and "by" in GROUPS[self.groups]:
            assert stats.groups == sorted(set(rows["key"]))
            pairs += [(stats.group(key), rows[rows["key"] == key]) for key in stats.groups[-2:-1]]
        for some, its_rows in pairs:
            mean, cov = self.moments(features[stats.columns], its_rows)
            assert some.n_rows == len(its_rows)
            assert_close(some.mean(), mean)
            assert_close(some.cov(), cov, 1e-9)

    def scores(self, training, new):
        """Of X on the first axis of PLSSVD, with the rows' IDs."""
        features, rows = self.prepared(training)
        mean, cov = self.moments(features, self.select_ingested(rows))
        x = [name for name in cov if name.startswith(("x", "site"))]
        x_z = y_z = [name for name in cov if name not in x + Y]
        if self.covariates == "by view":
            x_z, y_z = ["z"], ["w2"]

        def to_residuals(view, z):
            matrix = pd.DataFrame(np.eye(len(cov)), cov.index, cov.index)[view]
            slopes = np.linalg.pinv(cov.loc[z, z], 1e-10) @ cov.loc[z, view].to_numpy()
            matrix.loc[z] = -slopes
            return matrix.to_numpy()

        to_x, to_y = to_residuals(x, x_z), to_residuals(Y, y_z)
        axis = np.linalg.svd(to_x.T @ cov.to_numpy() @ to_y)[0][:, 0]
        features, rows = self.prepared(new)
        centered = features.reindex(columns=cov.index, fill_value=0) - mean
        scores = centered.fillna(0).to_numpy() @ to_x * centered[x].notna().to_numpy() @ axis
        is_incomplete = centered[x + x_z].isna().any(axis=1) & (self.missing == "drop")
        is_incomplete |= ~self.__class__(lag=self.lag).prepared(new)[1]["usable"]
        return pd.Series(np.where(is_incomplete, np.nan, scores), rows["id"])

    def model(self):
        return sc.PLSSVD(1, scale=False)


def parametrize_cases(seed, count=10, **excluded):
    """Every value of every option occurs, in combinations that the seed decides."""
    shuffler, columns = random.Random(seed), []
    for name, values in CHOICES.items():
        values = [value for value in values if value not in excluded.get(name, ())]
        columns.append(shuffler.sample((values * count)[:count], count))
    return pytest.mark.parametrize("case", list(map(Case, *columns)), ids=str)


def assert_scores(actual, expected):
    actual, is_scored = np.asarray(actual).reshape(-1), expected.notna().to_numpy()
    assert np.array_equal(~np.isnan(actual), is_scored)
    assert_close_up_to_sign(actual[is_scored], expected[is_scored], 1e-7)


def write_files(directory, case, numbers, seed=0):
    files = [case.rows(number, seed) for number in numbers]
    for number, rows in zip(numbers, files, strict=True):
        write_parquet(directory / f"{number}.parquet", rows, row_group_size=20)
    return files


NO_UPDATE, NO_SCAN = ["consecutive folds"], ["window"]


@parametrize_cases(1, groups=NO_UPDATE)
def test_update_follows_new_and_rewritten_files(case, tmp_path):
    directory, path = tmp_path / "d", tmp_path / "s"
    files = write_files(directory, case, [0, 1])
    case.check(sc.update(path, *case.views(directory), **case.options), files)
    files += write_files(directory, case, [2, 3])
    case.check(sc.update(path, directory), files)
    files[2:3] = write_files(directory, case, [2], seed=1)
    (directory / "3.parquet").unlink()
    case.check(stats := sc.update(path, directory, on_change="rebuild"), files[:3])
    if "folds" in case.options:
        fresh = sc.scan(*case.views(directory), **case.options)
        assert_close(stats.group(1).cov(), fresh.group(1).cov())


@parametrize_cases(2, groups=NO_SCAN)
def test_add_saved_statistics(case, tmp_path):
    first, second = (
        write_files(tmp_path / "a", case, [0, 1]),
        write_files(tmp_path / "b", case, [2]),
    )
    for name in "ab":
        sc.scan(*case.views(tmp_path / name), **case.options).save(tmp_path / f"{name}.stats")
    case.check(sc.load(tmp_path / "a.stats") + sc.load(tmp_path / "b.stats"), first, second)


@parametrize_cases(3, groups=NO_SCAN)
def test_load_then_transform_and_update_raw_rows(case, tmp_path):
    directory, files = tmp_path / "d", write_files(tmp_path / "d", case, [0, 1])
    model = case.model().set_params(missing=case.missing)
    model.fit_stats(sc.scan(*case.views(directory), **case.options))
    model.save(tmp_path / "m")
    model.save(tmp_path / "small", stats=False)
    expected = case.scores([files], [files[:1]])
    for each in (model, sc.load(tmp_path / "m"), sc.load(tmp_path / "small")):
        assert_scores(each.transform(files[0]), expected)

    files += write_files(directory, case, [2])
    continued = sc.load(tmp_path / "m").partial_fit(files[2], sample_weight=case.weights)
    case.check(continued.stats_, files[:2], files[2:])
    updated = sc.update(tmp_path / "m", directory)
    case.check(updated.stats_, files)
    assert_scores(updated.transform(directory), case.scores([files], [files]))


@pytest.mark.filterwarnings("ignore:2 new rows are older")  # a compacted file has fewer first rows
@parametrize_cases(4, 6, groups=NO_UPDATE, lag=["across", "within"])
def test_update_follows_delta_deletes_and_compaction(case, tmp_path):
    table, path = tmp_path / "t", tmp_path / "s"

    def files():
        uris = deltalake.DeltaTable(table).file_uris()
        return [pq.read_table(uri).to_pandas() for uri in uris]

    for number in range(3):
        deltalake.write_deltalake(table, case.rows(number), mode="append")
    sc.update(path, *case.views(table), **case.options)
    deltalake.DeltaTable(table).delete("id > 110 or site = 'c00'")
    case.check(sc.update(path, table), files())
    deltalake.DeltaTable(table).optimize.compact()
    deltalake.write_deltalake(table, case.rows(3), mode="append")
    case.check(stats := sc.update(path, table), files())
    if "folds" in case.options:
        fresh = sc.scan(*case.views(table), **case.options)
        assert_close(stats.group(1).cov(), fresh.group(1).cov())


@parametrize_cases(5, 8, groups=list(GROUPS))
def test_transform_to_append_matches_full_output(case, tmp_path):
    directory, out, files = (
        tmp_path / "d",
        tmp_path / "out",
        write_files(tmp_path / "d", case, range(4)),
    )
    model = case.model().fit_stats(sc.scan(*case.views(directory), **case.options))
    model.save(tmp_path / "m", stats=False)

    def append(model, present):
        model.transform_to(out, directory, keep="id", append=True)
        scores = pd.read_parquet(out).set_index("id").sort_index()
        expected = case.scores([files], [present])
        assert list(scores.index) == list(expected.index)
        assert_scores(scores, expected)

    for number in (2, 3):
        (directory / f"{number}.parquet").unlink()
    append(model, files[:2])
    write_files(directory, case, [2, 3])
    append(sc.load(tmp_path / "m"), files)
    (directory / "1.parquet").unlink()
    append(model, [files[0], *files[2:]])


@parametrize_cases(6, 8, groups=NO_UPDATE)
def test_cli_update_fit_and_transform(case, cli, tmp_path):
    directory, path, files = (
        tmp_path / "d",
        tmp_path / "s",
        write_files(tmp_path / "d", case, [0, 1]),
    )
    lag = ", ".join(["2", *(f"{n}={v!r}" for n, v in LAGS.get(case.lag, {}).items())])
    options = case.options | {
        "x_steps": ".".join(filter(None, [case.step, case.lag and f"lag({lag})"])),
        "na_values": case.sentinels and SENTINEL,
    }
    if case.covariates == "by view":
        options |= {f"{view}_covariates": z for view, z in options.pop("covariates").items()}
    words = ["-x", "x*,site" if case.has_category else "x*", "-y", "y*"]
    for name, value in options.items():
        value = ",".join(value) if isinstance(value, list) else value
        words += [f"--{name.replace('_', '-')}={value}"] if value else []

    def run(*words):
        code, printed, message = cli(*words)
        assert code == 0, message
        return printed

    run("update", path, directory, *words)
    files += write_files(directory, case, [2])
    assert json.loads(run("update", path, directory, "--json"))["n_rows"] == sc.load(path).n_rows
    case.check(sc.load(path), files)
    run("pls", path, "--method=svd", "--no-scale", "-k", 1, "-o", tmp_path / "m", "--no-stats")
    if not (case.groups == "window" and case.has_category):  # old levels have left the window
        run("transform", tmp_path / "m", directory, "-o", tmp_path / "out.parquet")
        assert_scores(pd.read_parquet(tmp_path / "out.parquet"), case.scores([files], [files]))


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_update_with_low_rank_moments(missing, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "MIN_LOW_RANK_COLUMNS", 200)
    directory, path = tmp_path / "d", tmp_path / "m"
    batches = [np.exp(correlated(12, 200, seed, 0) / 9) for seed in range(5)]
    batches[2][3, 7] = SENTINEL
    weights = np.arange(12) % 3 + 1

    def write(number, values):
        write_parquet(directory / f"{number}.parquet", {"v": list(values), "w": weights})

    def check(model, numbers):
        rows = pd.DataFrame(np.vstack([batches[number] for number in numbers]))
        rows = np.log(rows.mask(rows == SENTINEL))
        rows = rows.loc[rows.index.repeat(np.tile(weights, len(numbers)))]
        rows = (rows.dropna() if missing == "drop" else rows.fillna(rows.mean())).to_numpy()
        axes = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[2][:2]
        scores = model.transform(pd.DataFrame({"v": list(batches[4])}))
        assert_close_up_to_sign(scores, (np.log(batches[4]) - rows.mean(axis=0)) @ axes.T)

    write(0, batches[0])
    source = sc.read(directory, na_values=[SENTINEL])["v"].log()
    sc.PCA(2, missing=missing).fit(source, sample_weight="w").save(path)
    write(1, batches[1])
    check(sc.update(path, directory), [0, 1])
    assert path.stat().st_size < 1e5  # the matrix takes 320 kB
    write(0, batches[3])
    check(model := sc.update(path, directory, on_change="rebuild"), [3, 1])
    assert path.stat().st_size < 1e5
    check(model.partial_fit(pd.DataFrame({"v": list(batches[2])}), None, weights), [3, 1, 2])


@pytest.mark.parametrize(("first", "second"), [("drop", "mean"), ("pairwise", "drop")])
def test_update_rejects_other_missing_rule(first, second, tmp_path):
    directory, path, case = tmp_path / "d", tmp_path / "s", Case(second)
    files = write_files(directory, case, [0])
    sc.update(path, *case.views(directory), missing=first)
    files += write_files(directory, case, [1])
    with pytest.raises(sc.InputError, match=f"missing='{first}', not '{second}'.*rebuild"):
        sc.update(path, directory, missing=second)
    case.check(sc.update(path, directory, missing=second, on_change="rebuild"), files)


def test_update_of_complete_rows_accepts_new_rule_but_not_new_sentinels(tmp_path):
    directory, path, case = tmp_path / "d", tmp_path / "s", Case("mean", sentinels=True)
    files = write_files(directory, Case(), [0])
    sc.update(path, *case.views(directory))
    files += write_files(directory, case, [1])
    case.check(sc.update(path, directory, missing="mean"), files)
    with pytest.raises(sc.InputError, match="read without the na_values -888"):
        sc.update(path, sc.read(directory, na_values=[SENTINEL, -888]))


def test_update_restores_filter_under_other_roles(tmp_path):
    directory, files = tmp_path / "d", write_files(tmp_path / "d", Case(), [0])
    data = sc.read(directory, filter="w > 1")
    sc.MultiCCA(1).fit_stats(sc.scan(data[X + Y]), [X, Y]).save(tmp_path / "multi")
    stats = sc.MultiCCA(1).fit([data[X], data[Y]]).stats_
    sc.CCA(1).fit_stats(stats, X, Y).save(tmp_path / "cca")
    files += write_files(directory, Case(), [1])
    for name in ("multi", "cca"):
        Case().check(sc.update(tmp_path / name, directory).stats_, [f[f["w"] > 1] for f in files])


def test_update_rejects_new_rows_of_omitted_groups(tmp_path):
    directory, case = tmp_path / "d", Case(groups="period")
    files = write_files(directory, case, [0])
    by_site, weeks = (
        sc.scan(*case.views(directory), **options) for options in ({"by": "site"}, case.options)
    )
    sc.CCA(1).fit_stats(by_site.group("a")).save(tmp_path / "a")
    sum(map(by_site.group, by_site.groups)).save(tmp_path / "all")
    weeks.latest(1).save(tmp_path / "latest")
    files += write_files(directory, case, [1])
    with pytest.raises(sc.InputError, match="leave out the earlier rows of b, which has new"):
        sc.update(tmp_path / "a", directory)
    assert sc.update(tmp_path / "a", directory, on_change="rebuild").n_rows_ == 2 * N_ROWS
    assert sc.update(tmp_path / "all", directory).n_rows == 2 * N_ROWS
    case.check(sc.update(tmp_path / "latest", directory), [files[0][42:], files[1]])


def test_update_with_view_covariates_in_separate_files(tmp_path):
    case, files = Case(covariates="by view"), []
    for number, seed in ((0, 0), (1, 0), (0, 1)):
        files[number : number + 1] = (rows,) = write_files(tmp_path / "d", case, [number], seed)
        write_parquet(tmp_path / f"z/{number}.parquet", rows[["z"]])
        views, covariates = case.views(tmp_path / "d"), {"x": tmp_path / "z", "y": "w2"}
        stats = sc.update(tmp_path / "s", *views, covariates=covariates, on_change="rebuild")
        case.check(stats, files)


def test_update_imputes_added_table_column_in_older_files(tmp_path):
    case, table = Case("mean"), tmp_path / "t"
    files = [case.rows(0).assign(x1=np.nan), case.rows(1), case.rows(2)]
    deltalake.write_deltalake(table, files[0].drop(columns="x1"))
    for count in (2, 3):
        deltalake.write_deltalake(table, files[count - 1], mode="append", schema_mode="merge")
        case.check(sc.update(tmp_path / "s", *case.views(table), missing="mean"), files[:count])


def test_transform_to_append_rejects_duplicate_mixed_or_lost_rows(tmp_path):
    directory, case = tmp_path / "d", Case("mean", lag="across")
    write_files(directory, case, [0]), write_files(tmp_path / "other", case, [1])
    shutil.copytree(directory, tmp_path / "copy")
    lagged = sc.PCA(1, missing="mean").fit(case.views(directory)[0])
    plain = sc.PCA(1, missing="mean").fit(sc.read(directory)[X])
    lagged.transform_to(tmp_path / "lagged", directory, append=True)
    plain.transform_to(tmp_path / "plain", directory, append=True)
    with pytest.raises(sc.InputError, match="does not continue"):
        lagged.transform_to(tmp_path / "lagged", tmp_path / "other", append=True)
    with pytest.raises(sc.InputError, match="is a copy of .*0.parquet. Leave that file out"):
        plain.transform_to(tmp_path / "plain", tmp_path / "copy", append=True)
    with pytest.raises(sc.InputError, match="other options"):
        plain.transform_to(tmp_path / "plain", sc.read(directory, na_values=[0]), append=True)
    with pytest.raises(sc.InputError, match="other options"):
        plain.set_params(missing="drop").transform_to(tmp_path / "plain", directory, append=True)
    assert [len(pd.read_parquet(tmp_path / name)) for name in ("lagged", "plain")] == [N_ROWS] * 2
