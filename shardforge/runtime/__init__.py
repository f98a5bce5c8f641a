"""Runs artifacts. Python checks the arguments and allocates the results; `model.so` or `cuda/` does the rest."""
