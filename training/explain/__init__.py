"""Which columns a model goes by, why it answered as it did, and where it is weak."""
