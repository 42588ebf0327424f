"""The share of a scan in which the GIL is held, which limits how many threads it can feed."""

import ctypes
import signal
import time

import numpy as np

from benchmarks import data
from benchmarks.harness import Section, at_most, measure

_CPU_SECONDS = 5


def held_share(run, seconds=_CPU_SECONDS):
    """Interrupt whichever thread is running, at intervals of CPU time, and ask if it has the GIL.

    The handler is machine code, since one in Python would first have to take the GIL.
    """
    import numba

    from streamcca.kernels.numba_columns import to_pointer

    counts = np.zeros(2, np.int64)
    address = counts.ctypes.data
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))

    @numba.cfunc("void(intc)")
    def count(_):
        to_pointer(address, np.int64)[holds_gil()] += 1

    install = ctypes.CDLL(None).signal
    install(signal.SIGPROF, ctypes.c_void_p(count.address))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        until = time.process_time() + seconds
        while time.process_time() < until:
            run()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return float(counts[1] / counts.sum())


def percent(name):
    """A case that measures itself, on a workload or on one of two controls."""
    import streamcca as sc
    from streamcca import kernels

    kernels.enable_numba()  # as by any job that could occupy many threads
    matrix = np.ones((1000, 1000), np.float32)
    controls = {"a Python loop": lambda: sum(range(10**6)), "BLAS": lambda: matrix @ matrix}
    run = controls.get(name) or (lambda: sc.scan(data.workload(name)))
    run()
    share = held_share(run, 1 if name in controls else _CPU_SECONDS)
    return lambda: 100 * share


def run():
    section = Section(
        "The GIL",
        "The share of a scan's CPU time that is spent with the GIL, planning included, from"
        " samples of the running thread. The first two rows check the method.",
        ["work", "% with the GIL"],
    )
    for name in ["a Python loop", "BLAS", *data.WORKLOADS]:
        if name in data.WORKLOADS:
            data.workload(name)
        share = measure(percent, name).answer
        section.add(name, at_most(share, 2, "") if name in data.WORKLOADS else share)
    return section
