"""`broker serve`, which answers enclaves over HTTP."""
