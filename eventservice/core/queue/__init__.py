"""What one subscription has yet to finish: a position in the log, and rows for what is out of turn."""
