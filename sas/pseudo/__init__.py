"""Pseudo categories: images that show a spurious attribute without any class."""
