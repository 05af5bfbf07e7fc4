"""Who takes part: keys, kits, founding a federation and changing its charter."""
