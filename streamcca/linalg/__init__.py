"""Problems, solutions, and the pure functions of matrices that turn one into the other."""
