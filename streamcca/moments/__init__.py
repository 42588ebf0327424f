"""Moments, Stats, their manifests and their saved format."""
