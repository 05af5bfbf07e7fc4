"""The default profile's scan, audit and splice search."""
