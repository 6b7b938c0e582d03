"""Sampling, calibration, and the results that predictions come as."""
