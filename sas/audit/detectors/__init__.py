"""Detectors that give evidence of shortcuts. They do not affect the verdict."""
