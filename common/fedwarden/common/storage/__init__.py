"""What a party keeps on disk: its ledger and its blobs, written so that a crash loses nothing."""
