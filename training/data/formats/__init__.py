"""From a file to its rows of cells."""
