"""Datasets of files, stores, tables and in-memory data, read as batches of raw columns."""
