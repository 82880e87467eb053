"""Finding, building and loading the parts of any stock model."""
