"""Metrics, calibration, baselines and warnings."""
