"""Whole federations on one machine: in one process, or with a process for each party."""
