"""A recipe's settings, command line and run."""
