"""The parts of `BayesianModel` that run a network, compute its loss and sample it."""
