"""The federation's model as NumPy arrays, with the same bits on every host."""
