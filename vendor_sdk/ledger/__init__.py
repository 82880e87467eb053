"""The database of licences, grants and usage. All of the vendor's SQL is here."""
