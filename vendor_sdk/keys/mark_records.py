"""What the key store holds of each marked copy."""

from typing import Annotated

from pydantic import Field, StringConstraints

from semiopen.formats.documents import Count, Label, Record, Sha256

SECRET_PREFIX = "mark-"  # noqa: S105  It opens the name of a secret from which patterns are drawn.


class MarkRecord(Record):
    """With its secret, this gives the copy's pattern, whatever has become of the copy's seal."""

    customer: Label
    source_sha256: Sha256  # Of the unmarked weights, as in their seal's record.
    secret: Annotated[str, StringConstraints(pattern=f"^{SECRET_PREFIX}[0-9a-f]{{32}}$")]
    scheme: Count  # The version of the rule by which the pattern is drawn.
    spacing: Annotated[int, Field(ge=1, le=256)]  # One weight in this many carries the mark.
    created: Count
