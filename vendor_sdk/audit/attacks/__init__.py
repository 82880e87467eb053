"""What a thief does: which layers are sealed, what is asked and what is trained."""
