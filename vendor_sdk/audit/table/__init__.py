"""The table attack: a row for each token in place of the sealed layers, with no training."""
