"""Choose among the covariance, Gram and iterative solvers."""

from streamcca import config
from streamcca.exceptions import InputError
from streamcca.execution import run_reduction
from streamcca.moments import moments
from streamcca.query.plan import RowIndex, ScanPlan
from streamcca.reductions.column_statistics import ColumnStatisticsReduction
from streamcca.wide import gram, iterative
from streamcca.wide.krylov import SolverSpec, plan_sizes

_CHECKS = {"gram": gram.check_supported, "iterative": iterative.check_supported}


def rank_solvers(spec: SolverSpec, plan: ScanPlan) -> list[str]:
    """Return the solvers that fit in memory and can do the job, the fastest first."""
    refusals = {}
    for solver, check in _CHECKS.items():
        try:
            check(spec, plan)
        except InputError as error:
            refusals[solver] = str(error)
    possible = [solver for solver in _CHECKS if solver not in refusals]
    if plan.schema.width <= moments.get_max_width():
        possible.append("covariance")
    if not possible:
        raise InputError(_describe_memory_limit(plan, refusals))
    if len(possible) == 1:
        return possible
    density = _measure_density(plan)
    return sorted(possible, key=lambda solver: estimate_seconds(solver, spec, plan, density))


def estimate_seconds(solver: str, spec: SolverSpec, plan: ScanPlan, density: float) -> float:
    """Estimate the relative time of `solver`. `density` is below 1 for sparse data."""
    n, p, product = plan.n_rows or 0, plan.schema.width, config.SOLVER_SECONDS_PER_PRODUCT
    read = n * p * config.SOLVER_SECONDS_PER_VALUE
    if solver == "covariance":
        return read + (n * p**2 / 2 + config.SOLVE_PRODUCTS * p**3) * product
    if solver == "gram":
        return (
            config.GRAM_READ_COUNT * read + (p * n**2 / 2 + config.SOLVE_PRODUCTS * n**3) * product
        )
    sizes = plan_sizes(spec, iterative.get_view_widths(plan.schema))
    block = sum(each.block for each in sizes if not each.is_whole)
    # Chunks that hold whole columns suit the Gram solver, which reads them by panels.
    read *= max(
        (part.count_decodes() for d in plan.datasets for part in d.fragments[:1]), default=1
    )
    if density < 1:
        on_rows = density * (read + 2 * block * n * p * config.SECONDS_PER_SPARSE_PRODUCT)
    else:
        on_rows = read + 2 * block * n * p * product
    n_passes = config.EXPECTED_PASSES * len(sizes)
    return n_passes * (on_rows + config.BASIS_PRODUCTS * p * block**2 * product)


def _measure_density(plan: ScanPlan) -> float:
    plan = plan.load_row_counts().select_columns(["x"]).derive(missing="mean")
    row_count = min(plan.n_rows or 0, config.SPARSITY_SAMPLE_ROWS)
    if plan.lags or not row_count:
        return 1.0
    first = plan.select_rows(
        [RowIndex(spans).slice_rows(0, row_count) for spans in plan.row_ranges]
    )
    statistics = run_reduction(first, ColumnStatisticsReduction(plan.schema))
    return statistics.density


def _describe_memory_limit(plan: ScanPlan, refusals: dict[str, str]) -> str:
    width = plan.schema.width
    is_short = plan.n_rows is not None and 2 * plan.n_rows <= moments.get_max_width()
    required = moments.format_gigabytes(moments.estimate_required_bytes(width))
    available = moments.format_gigabytes(moments.get_memory_bytes())
    refusal = refusals["gram" if is_short else "iterative"]
    return (
        f"{width:,} columns need about {required} for their covariance matrix, and this machine "
        f"has {available}, which is enough for {moments.get_max_width():,} columns. {refusal}"
    )
