"""What a running party shows of itself: its present wait, and metrics by round."""
