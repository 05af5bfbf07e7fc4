"""The gRPC sessions around the client's state machine."""
