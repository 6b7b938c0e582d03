"""Methods that are fitted on held-out outputs and applied to a prediction."""
