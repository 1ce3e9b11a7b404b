"""What operators' commands ask for. Arguments and results are JSON."""
