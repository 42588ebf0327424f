"""Cross-validation, resampling and the comparison of fits."""
