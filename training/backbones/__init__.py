"""Finds a pretrained network, and embeds a data set's images with it."""
