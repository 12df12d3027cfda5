"""File, progress and tensor helpers."""
