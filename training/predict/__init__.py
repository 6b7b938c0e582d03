"""Finding a stored model, and asking it."""
