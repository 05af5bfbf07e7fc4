"""Sums of vectors that the coordinator adds but can neither read nor alter."""
