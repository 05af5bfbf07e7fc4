"""What the coordinator and the clients share: charter, identity, ledger and encrypted sum."""
