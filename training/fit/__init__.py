"""From a config and a data set to trained networks."""
