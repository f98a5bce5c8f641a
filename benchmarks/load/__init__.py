"""The service under load and under faults: `python -m benchmarks.load [TRIAL ...]`."""
