"""Ready-made training runs."""
