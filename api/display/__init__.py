"""What the command line and a notebook both show."""
