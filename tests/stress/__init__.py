"""Long checks. Each module is a command, and pytest runs a short version of the first two."""
