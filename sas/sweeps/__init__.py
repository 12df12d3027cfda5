"""Sweeps over datasets, methods and seeds, and their tables."""
