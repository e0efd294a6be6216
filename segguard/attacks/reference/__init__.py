"""Published attacks, one file for each paper, and the loops that they share."""
