"""The files of a run directory, and loading models and shields from them."""
