"""Locations, retries, atomic writes and the registry of formats."""
