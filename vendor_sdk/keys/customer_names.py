"""Names are one customer's whatever their case, their spacing and the encoding of their accents."""

import unicodedata


def folded(name: str) -> str:
    # Folding can undo a normal form, so it is taken on both sides.
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", name).casefold())
    return " ".join(text.split())


def same_customer(one: str, other: str) -> bool:
    return folded(one) == folded(other)
