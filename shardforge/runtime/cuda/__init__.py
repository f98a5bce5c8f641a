"""Runs CUDA artifacts: one launcher, which follows `plan.json`, over the drivers that `driver.py` describes."""
