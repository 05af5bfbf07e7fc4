"""The gRPC server around the coordinator's state machine."""
