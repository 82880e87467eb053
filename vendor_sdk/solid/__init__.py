"""Internal: choosing how many bottom layers to seal."""
