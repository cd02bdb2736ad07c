"""Finding and reading users' files: from a path or a Hub id to labelled splits. Nothing here trains."""
