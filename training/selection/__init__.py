"""`lbd select`: which rows to label next, and which labels to check."""
