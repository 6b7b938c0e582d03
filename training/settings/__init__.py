"""What a user can say about a run, and what each model makes of it."""
