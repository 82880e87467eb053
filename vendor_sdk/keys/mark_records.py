"""What the key store holds of each marked copy."""

from semiopen.formats.documents import Count, Label, Record


class MarkRecord(Record):
    customer: Label
    created: Count
