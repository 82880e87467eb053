"""`doctor`, which tells a customer what is wrong and what to do about it."""
