"""The stages of a run. `run.py` holds their order."""
