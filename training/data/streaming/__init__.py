"""Data that stays on disk."""
