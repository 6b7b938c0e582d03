"""Explanations, drift tests and active learning for a trained model."""
