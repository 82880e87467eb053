"""Verifying Intel TDX quotes."""
