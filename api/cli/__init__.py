"""The `lbd` command."""
