"""The Gram and iterative solvers for wide data, and the choice of a solver."""
