"""Bringing an audit's runs together as figures and sentences."""
