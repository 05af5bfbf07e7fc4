"""Long checks. Each has a `make` target, and pytest runs the schedules and the fuzzer in brief."""
