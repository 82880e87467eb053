"""Questions that take many runs to answer, such as how deep to seal."""
