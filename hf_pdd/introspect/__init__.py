"""Every guess about the user's code: its labels, rows, collator, model, outputs and loss."""
