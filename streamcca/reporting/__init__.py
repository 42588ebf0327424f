"""Draw plots and write the HTML report."""
