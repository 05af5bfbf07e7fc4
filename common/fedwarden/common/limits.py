"""Limits on what one party may send another. docs/threat-model.md lists them for users."""

STATEMENT_BYTES = 24_000  # That even a full roster's members may each sign.
# These two keep an honest member's statements within that size.
MAX_LISTED_LABELS = 5000
MAX_LISTED_SPLICES = 1000
MAX_SAMPLES = 10**10  # That one site may claim. A full roster's total stays far below 2**64.
MAX_REASON_LENGTH = 300  # Characters of a member's reason for abandoning a step.
PARCEL_BYTES = 1 << 20  # Of a checkpoint in one message, well inside gRPC's limit of 4 MiB.


def max_statement_bytes(members: int) -> int:
    """A roster's statements must fit one gRPC message, or a member could block every entry."""
    return max(STATEMENT_BYTES, 1_500_000 // members)


def max_metric_words(members: int) -> int:
    """For the states of all metrics together. The rest of a scan takes under 16,000 bytes."""
    return (max_statement_bytes(members) - 16_000) // 8


def max_parcels(values: int) -> int:
    """For a checkpoint: 4 bytes for each value, 4 for its momentum, and 1 GiB for the rest."""
    return (8 * values + (1 << 30)) // PARCEL_BYTES
