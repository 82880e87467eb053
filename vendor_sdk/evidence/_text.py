"""Text files that have been through mail, an editor or a Windows shell."""

import json


def as_utf8(data: bytes) -> bytes:
    """Without a byte order mark. What cannot be decoded is left for the caller's parser to name."""
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff").encode()
    except UnicodeError:
        return data
