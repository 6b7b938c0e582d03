"""A run's result, its model card, and the templates of the HTML pages."""
