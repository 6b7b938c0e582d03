"""Compares dropout strategies over seeds."""
