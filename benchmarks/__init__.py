"""Benchmarks. Run `python -m benchmarks --help` from the repository root."""

import os

# An installed package has its bytecode, so no process that is timed should have to compile ours.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
