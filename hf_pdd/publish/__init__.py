"""Model cards, figures and uploads."""
