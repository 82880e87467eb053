"""The two kinds of database that can hold a ledger, and all that is peculiar to each."""
