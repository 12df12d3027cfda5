"""Conformance checks for methods, on tiny random models: `python -m sas.testing my_package.module:MyMethod`."""
