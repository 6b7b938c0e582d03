"""What a user can say about a run, and how that is checked and stored."""
