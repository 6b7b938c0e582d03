"""Progress bars, tables and messages, for the command line and notebooks alike."""
