"""The table encoder and the exports."""
