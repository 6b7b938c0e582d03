"""Tells rows that are unlike the training rows."""
