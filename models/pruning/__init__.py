"""Learns which units a network can do without, and makes the smaller network."""
