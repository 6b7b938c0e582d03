"""Tables of users and items."""
