"""Version 1 of the wire contract. `make proto` regenerates the stubs."""
