"""The client's state machine. Nothing here does I/O, reads a clock or imports torch."""
