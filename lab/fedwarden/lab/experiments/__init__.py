"""Experiments: sweeps of federations, attacked and clean, through the product's own machines."""
