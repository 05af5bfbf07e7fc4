"""Founding a federation, changing its charter, and bringing the changes to each kit."""
