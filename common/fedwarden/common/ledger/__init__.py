"""The hash-chained ledger: what it stores, what it means, and what may be added to it."""
