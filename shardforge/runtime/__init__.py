"""Runs artifacts. Python checks the arguments and allocates the results; all else is one call into `model.so`."""
