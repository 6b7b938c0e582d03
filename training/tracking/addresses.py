"""Keeps the passwords in a store's address out of what is shown."""

import re

import mlflow


def without_passwords(text: str) -> str:
    """Removes the user and password from each URI in the text, and any secret in its query."""
    text = re.sub(r"://\S*@", "://", text)
    return re.sub(r"(?i)\b(password|pwd|token)(=|%3D)[^&;\s]*", r"\1\2***", text)


def store_address() -> str:
    """Gives the address of MLflow's current store, fit to be shown."""
    return without_passwords(mlflow.get_tracking_uri())


def is_server() -> bool:
    """Says whether the current store is a tracking server, and not a database."""
    return mlflow.get_tracking_uri().startswith(("http://", "https://"))
