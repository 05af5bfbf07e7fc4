"""A user's task: loading it, laying out its model, training and metrics."""
