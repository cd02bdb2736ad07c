"""Fitting rounds of changing length into `Trainer`."""
