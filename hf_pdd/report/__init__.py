"""Tables and figures of a run, from what it saved. Nothing here imports torch."""

FIGURES_DIR = "figures"
FIGURE_NAMES = ("datapoints.png", "class_scores.png", "class_share.png")
CONFUSION_NAME, COMPARISON_NAME = "confusion.png", "comparison.md"
