"""What both state machines share: the table of phases, effects, and the wire's limits."""
