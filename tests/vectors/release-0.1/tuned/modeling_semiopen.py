"""Lets AutoModelForCausalLM load this package when given trust_remote_code=True."""

from semiopen import SemiOpenModel

__all__ = ["SemiOpenModel"]
