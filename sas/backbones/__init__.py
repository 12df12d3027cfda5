"""Frozen vision-language models. No other package accesses their internal modules."""
