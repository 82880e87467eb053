"""What the key store holds of a broker's own key, to which the builder encrypts."""

from semiopen.formats.documents import Count, Record


class BrokerKeyRecord(Record):
    created: Count
