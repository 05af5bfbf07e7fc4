"""Data sets, reference models, attacks, experiments and the demo."""
