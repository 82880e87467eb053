"""Measuring how much of a model a thief could rebuild."""
