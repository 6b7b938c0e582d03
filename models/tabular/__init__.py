"""Turns a table's raw columns into features, inside the model and its exports."""
