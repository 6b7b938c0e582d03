"""A run's figures. They are drawn without pyplot, so they leave a notebook's own plots alone."""
