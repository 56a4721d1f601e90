"""One function for each command, which returns its result."""
