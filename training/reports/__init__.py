"""What is written for people to read: web pages, and descriptions in MLflow."""
