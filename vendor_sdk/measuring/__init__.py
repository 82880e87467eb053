"""Predicting what the hardware will measure of an image."""
