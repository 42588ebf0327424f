"""Declare the commands and their options. Nothing heavy is imported, so `--help` is instant."""

import argparse
import csv
import re
from typing import NoReturn, TypeAlias

from streamcca import __version__
from streamcca.exceptions import escape_control_characters

Options: TypeAlias = "argparse._ActionsContainer"  # a parser, or a group of its options
Commands: TypeAlias = "argparse._SubParsersAction[Parser]"

_MISSING_RULES = ["error", "drop", "mean", "pairwise"]
_SELECTION = "comma-separated names or globs"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report `message` without values: a misspelled --storage-option may hold a secret."""
        super().error(escape_control_characters(re.sub(r"=[^']*", "=...", message)))


def _parse_names(text: str) -> list[str]:
    """Split `text` at commas. A name that holds a comma goes in double quotes."""
    return [name for name in next(csv.reader([text], skipinitialspace=True), []) if name]


def _parse_number(text: str) -> int | float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _parse_ridge(text: str) -> object:
    values = [value if value == "auto" else float(value) for value in text.split(",")]
    return values[0] if len(values) == 1 else tuple(values)


def _parse_counts(text: str) -> object:
    values = tuple(map(int, text.split(",")))
    return values[0] if len(values) == 1 else values


def _parse_setting(text: str) -> tuple[str, str | bool]:
    name, equals, value = text.partition("=")
    # Anything else could be part of a secret, which fsspec would repeat as an unknown name.
    if not (equals and re.fullmatch(r"[a-z_][a-z0-9_]*", name) and value.strip("=")):
        raise argparse.ArgumentTypeError("expected an option's name, an equals sign and its value")
    return name, {"true": True, "false": False}.get(value.lower(), value)


# argparse puts a converter's name in its message.
_parse_number.__name__, _parse_ridge.__name__, _parse_counts.__name__ = "number", "ridge", "count"


def _parse_keys(text: str) -> str | list[str]:
    names = _parse_names(text)
    return names if len(names) > 1 else text


def _parse_dimensions(text: str) -> list[str | int]:
    return [
        int(name) if name.removeprefix("-").isdecimal() else name for name in _parse_names(text)
    ]


def _add_selection(parser: Options, flag: str, description: str) -> None:
    parser.add_argument(flag, type=_parse_names, action="extend", metavar="SEL", help=description)


def _add_integer(parser: Options, flag: str, metavar: str, description: str) -> None:
    parser.add_argument(flag, type=int, metavar=metavar, help=description)


def _add_flag(parser: Options, flag: str, description: str) -> None:
    parser.add_argument(flag, action="store_true", default=None, help=description)


def _add_json(parser: Options) -> None:
    _add_flag(parser, "--json", "print one JSON object")


def _add_storage(parser: Options) -> None:
    parser.add_argument(
        "--storage-option",
        type=_parse_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for URLs, passed to fsspec; may be repeated",
    )


def _add_reading(parser: Options) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--where",
        metavar="CONDITION",
        help="Parquet rows to keep: \"year >= 2020 and site == 'A'\"",
    )
    _add_integer(group, "--version", "N", "of a Delta table, or an Iceberg snapshot's ID")
    _add_selection(group, "--categorical", "columns to one-hot code although they hold numbers")
    group.add_argument(
        "--na-values",
        type=_parse_names,
        action="extend",
        metavar="V[,V]",
        help="values that mark a missing value; write --na-values=-999,-888",
    )
    group.add_argument("--layer", metavar="NAME", help="of AnnData, in place of its X")
    group.add_argument(
        "--sample-dims",
        type=_parse_dimensions,
        action="extend",
        metavar="DIMS",
        help="the dimensions that are the rows: names for a cube, axis numbers for .npy files",
    )
    group.add_argument(
        "--feature-weights", choices=["coslat"], help="weight a cube's cells by their area"
    )
    group.add_argument(
        "--absent-chunks",
        choices=["error", "fill"],
        default="error",
        help="Zarr or HDF5 chunks that are not stored",
    )
    group.add_argument("--encoding", help="of CSV (default: UTF-8)")
    group.add_argument(
        "--separator",
        type=lambda text: text.replace("\\t", "\t"),
        help="of CSV (default: found from the file)",
    )
    group.add_argument("--decimal", metavar="MARK", help="of CSV: . or ,")
    group.add_argument("--thousands", metavar="MARK", help="of CSV")
    _add_integer(group, "--header-line", "N", "of CSV, from 1; 0 if there is none")
    group.add_argument(
        "--quoting",
        action=argparse.BooleanOptionalAction,
        help="of CSV: trust quotes, or read them as ordinary characters",
    )
    _add_storage(group)
    group.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _add_steps(parser: Options, two_views: bool) -> None:
    for view in "xy" if two_views else "x":
        description = f"what to do to {view.upper()} first: 'snv().savgol(11, 2, deriv=1)'"
        parser.add_argument(f"--{view}-steps", metavar="STEPS", help=description)


def join_covariates(args: argparse.Namespace) -> None:
    """Turn --x-covariates and --y-covariates into the dictionary that the library takes."""
    by_view = {view: getattr(args, f"{view}_covariates", None) or [] for view in "xy"}
    if any(by_view.values()):
        args.covariates = {view: (args.covariates or []) + own for view, own in by_view.items()}


def _add_data(parser: Options, two_views: bool = True) -> None:
    parser.add_argument("data", metavar="DATA", help="a file, directory, glob or URL")
    _add_selection(parser, "-x", f"X: {_SELECTION} (default: all other numeric columns)")
    parser.set_defaults(y=None, y_data=None)
    if two_views:
        parser.add_argument("y_data", metavar="Y_DATA", nargs="?", help="Y, if it is stored apart")
        _add_selection(parser, "-y", f"Y: {_SELECTION}")
    _add_selection(parser, "--covariates", "columns to regress out first")
    _add_steps(parser, two_views)
    for view in "xy" if two_views else "":
        _add_selection(parser, f"--{view}-covariates", f"the same, for {view.upper()} alone")
    parser.add_argument("--weights", metavar="COLUMN", help="how many rows each row counts as")
    parser.add_argument(
        "--missing", choices=_MISSING_RULES, help="the rule for missing values (default: error)"
    )
    parser.add_argument(
        "--precision", choices=["auto", "double"], help="double: no float32 products"
    )
    _add_json(parser)
    _add_reading(parser)


def _add_groups(parser: Options) -> None:
    parser.add_argument(
        "--by", type=_parse_keys, metavar="COLUMNS", help="keep statistics for each of their values"
    )
    parser.add_argument(
        "--period", metavar="ALIAS", help="group the times of --by: h, D, W, M, ..."
    )
    _add_integer(parser, "--folds", "K", "keep statistics for K random folds")
    _add_fold_by(parser)


def _add_fold_by(parser: Options) -> None:
    _add_selection(
        parser, "--fold-by", "keep the rows of each value, such as a subject, in one fold"
    )


def _add_shuffle(parser: Options) -> None:
    parser.add_argument(
        "--no-shuffle",
        dest="shuffle",
        action="store_false",
        default=None,
        help="make the folds consecutive blocks, as a time series needs",
    )


def _add_model(commands: Commands, name: str, description: str, tuned: str | None = None) -> Parser:
    parser = commands.add_parser(
        name,
        help=description,
        description=f"{description.capitalize()}. DATA may be a statistics file.",
    )
    _add_data(parser, two_views=name != "pca")
    parser.add_argument(
        "-k",
        "--components",
        dest="n_components",
        type=_parse_number,
        metavar="N",
        help="the number of components",
    )
    parser.add_argument(
        "--scale",
        action=argparse.BooleanOptionalAction,
        help="divide columns by their standard deviations",
    )
    parser.add_argument("-o", "--output", metavar="MODEL", help="save the model")
    _add_flag(parser, "--no-stats", "save only what applying the model needs")
    parser.add_argument("--report", metavar="PAGE", help="write an HTML report")
    parser.add_argument(
        "--color", metavar="COLUMN", help="color the report's scores by this column"
    )
    parser.set_defaults(run="fit", method=None, limits=None)
    _add_validation(parser, name, tuned)
    return parser


def _add_validation(parser: Parser, command: str, tuned: str | None) -> None:
    group = parser.add_argument_group("validation")
    parser.set_defaults(cv=None, bootstrap=None, permutations=None, forward=None, one_se=None)
    if tuned:
        _add_integer(group, "--cv", "K", f"choose {tuned} by K-fold cross-validation")
        _add_flag(
            group, "--forward", "cross-validate on consecutive blocks, fitting on earlier ones only"
        )
        _add_flag(
            group, "--one-se", "take the simplest candidate within one standard error of the best"
        )
    if command != "kcca":
        _add_integer(group, "--bootstrap", "GROUPS", "intervals from resampling this many groups")
    if command not in ("pca", "regress"):
        _add_integer(group, "--permutations", "N", "test each component by N resamples")
        _add_integer(group, "--folds", "K", "the consecutive blocks of that test (default: 20)")
    _add_shuffle(group)
    _add_fold_by(group)


def _add_drift(commands: Commands) -> None:
    parser = commands.add_parser("drift", help="compare two sets of rows, by statistics or models")
    parser.add_argument("before", metavar="A", help="the earlier statistics, model or data")
    parser.add_argument("after", metavar="B", help="the later")
    _add_selection(parser, "--columns", f"those to compare: {_SELECTION} (default: all)")
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="exit with 3 if a mean shift, log scale ratio or change of correlation is larger",
    )
    parser.add_argument(
        "-k", "--components", dest="n_components", type=int, metavar="N", help="for the angles"
    )
    parser.add_argument(
        "--pairs", dest="n_pairs", type=int, metavar="N", help="to list (default: 10)"
    )
    parser.add_argument("--missing", choices=_MISSING_RULES, help="for data (default: error)")
    parser.add_argument("--report", metavar="PAGE", help="write an HTML report")
    _add_json(parser)
    _add_reading(parser)


def _add_models(commands: Commands) -> None:
    cca = _add_model(commands, "cca", "canonical correlation analysis", "the ridge")
    cca.add_argument(
        "--n-pcs",
        type=_parse_counts,
        metavar="N[,N]",
        help="use each view's leading principal components",
    )
    pls = _add_model(
        commands, "pls", "partial least squares", "the number of components, up to -k,"
    )
    pls.add_argument(
        "--method", choices=["regression", "canonical", "svd"], help="(default: regression)"
    )
    pca = _add_model(commands, "pca", "principal component analysis")
    _add_flag(pca, "--whiten", "give the scores variance 1")
    pca.add_argument("--rotation", choices=["varimax"], help="rotate the loadings")
    for parser in (cca, pls):
        parser.add_argument(
            "--n-nonzero",
            type=_parse_counts,
            metavar="N[,N]",
            help="use at most this many columns of each view in a component",
        )
    for parser in (pca, pls):
        parser.add_argument(
            "--limits", type=float, metavar="LEVEL", help="the control limits of T² and Q"
        )
    regress = _add_model(
        commands,
        "regress",
        "linear, ridge or principal-component regression",
        "alpha, or with pcr the components,",
    )
    regress.add_argument(
        "--method",
        choices=["ols", "ridge", "pcr"],
        help="(default: pcr with -k, ridge with --alpha or --cv, else ols)",
    )
    regress.add_argument("--alpha", "--ridge", type=float, help="the ridge penalty")
    _add_model(commands, "rda", "redundancy analysis")
    kcca = _add_model(commands, "kcca", "kernel canonical correlation analysis")
    kcca.add_argument("--kernel", choices=["rbf", "polynomial", "linear"], help="(default: rbf)")
    kcca.add_argument(
        "--landmarks", dest="n_landmarks", type=int, metavar="N", help="(default: 300)"
    )
    kcca.add_argument("--gamma", type=float, help="the kernel's coefficient")
    kcca.add_argument("--degree", type=int, help="of the polynomial kernel")
    kcca.add_argument(
        "--seed", dest="random_state", type=int, metavar="N", help="decides the landmarks"
    )
    for parser in (cca, pls, pca, regress):
        parser.add_argument(
            "--solver",
            choices=["auto", "covariance", "gram", "iterative"],
            help="the solver; covariance gives a model that can be updated (default: auto)",
        )
    for parser in (cca, kcca):
        parser.add_argument(
            "--ridge",
            type=_parse_ridge,
            metavar="R[,R]",
            help="a number, one for each view, or auto",
        )


def _add_statistics(commands: Commands) -> None:
    scan = commands.add_parser(
        "scan", help="read data once and save its statistics; resumes if interrupted"
    )
    _add_data(scan)
    _add_groups(scan)
    _add_shuffle(scan)
    update = commands.add_parser("update", help="add new rows to saved statistics or a saved model")
    update.add_argument("target", metavar="STATS", help="created by the first update")
    _add_data(update)
    _add_groups(update)
    update.add_argument(
        "--on-change",
        choices=["error", "rebuild", "keep"],
        help="if a counted file changed or vanished (default: follow a table's log, else error)",
    )
    update.add_argument(
        "--overlap",
        choices=["add", "skip"],
        help="count new files that may hold rows counted already, or skip them (default: error)",
    )
    _add_integer(update, "--keep-groups", "N", "keep only the latest N groups of --by")
    _add_integer(update, "--stop", "ROWS", "the committed row count of a Zarr array")
    _add_flag(update, "--watch", "keep updating as data arrives")
    update.add_argument(
        "--interval", type=float, default=2.0, metavar="SECONDS", help="between looks (default: 2)"
    )
    merge = commands.add_parser("merge", help="pool statistics files")
    merge.add_argument("inputs", metavar="STATS", nargs="+")
    _add_json(merge)
    _add_storage(merge)
    for parser in (scan, merge):
        parser.add_argument("-o", "--output", metavar="STATS", required=True)
    info = commands.add_parser("info", help="describe data, statistics or a model")
    info.add_argument("data", metavar="PATH")
    _add_json(info)
    _add_reading(info)


def _add_writers(commands: Commands) -> None:
    for name, description in (("transform", "scores"), ("predict", "predictions")):
        parser = commands.add_parser(
            name, help=f"write a saved model's {description} for every row"
        )
        parser.add_argument("model", metavar="MODEL")
        parser.add_argument("data", metavar="DATA")
        parser.add_argument(
            "-o",
            "--output",
            metavar="OUT",
            required=True,
            help="a directory, a .parquet file or a .zarr store",
        )
        _add_selection(parser, "-x", "X, if the model's columns have no names")
        _add_steps(parser, name == "transform")
        _add_selection(parser, "--keep", "columns to carry along, such as an ID")
        _add_flag(parser, "--overwrite", "replace existing output")
        _add_flag(parser, "--append", "write only what the output lacks")
        parser.add_argument("--vector", metavar="NAME", help="write one column of float32 lists")
        parser.set_defaults(run="write", y=None, y_data=None, written=description)
        parser.set_defaults(only_y=False, contributions=None)
        if name == "transform":
            parser.add_argument("y_data", metavar="Y_DATA", nargs="?", help="also write Y's scores")
            _add_selection(parser, "-y", "also write Y's scores")
            parser.add_argument(
                "--diagnostics",
                dest="written",
                action="store_const",
                const="diagnostics",
                default=description,
                help="write T² and Q instead (PCA and PLS)",
            )
            parser.add_argument(
                "--contributions", choices=["q", "t2"], help="write each column's part in Q or T²"
            )
            _add_flag(parser, "--only-y", "write Y's scores alone")
        else:
            parser.add_argument(
                "--labels",
                dest="written",
                action="store_const",
                const="labels",
                default=description,
                help="write the predicted class, for a model of labels",
            )
        _add_reading(parser)


def build_parser() -> Parser:
    parser = Parser(
        prog="streamcca",
        description="Exact CCA, PLS and PCA on data larger than memory, in one pass.",
    )
    parser.add_argument(
        "--version", action="version", dest="program", version=f"streamcca {__version__}"
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    _add_models(commands)
    _add_statistics(commands)
    _add_drift(commands)
    _add_writers(commands)
    return parser
