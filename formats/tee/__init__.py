"""The reports of confidential hardware, and what a licence asks of them."""
