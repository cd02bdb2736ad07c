"""The one error of our own."""


class Unsupported(ValueError):
    """Trainer could train this, but PDD cannot choose its rows. Unless more was asked for, all are trained on."""
