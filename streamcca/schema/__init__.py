"""The features of a scan: their names, levels, grids and selection."""
