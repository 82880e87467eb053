"""Running attacks so that they can be resumed."""
