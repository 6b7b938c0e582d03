"""All that differs between Keras's backends."""
