"""Tests whether a batch of rows still looks like the training rows."""
