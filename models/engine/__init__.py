"""How a training step is computed, and made fast."""
