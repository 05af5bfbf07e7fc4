"""Scans, audits and splice searches, in two profiles behind one interface."""
