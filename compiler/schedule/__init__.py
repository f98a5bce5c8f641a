"""Scheduling: from each fused stage to a kernel of explicit loops."""
