"""Errors, grouped by whose fault they are. Each message names the cause and the remedy."""


class FedwardenError(Exception):
    """Anything that a command reports without a traceback."""

    exit_code = 1


class SetupError(FedwardenError):
    """A kit, charter, task or argument is wrong."""

    exit_code = 2


class UnknownTaskError(SetupError):
    """The task may well train, but it is not of a kind that this part of fedwarden handles."""


class UnreachableError(FedwardenError):
    """Other parties stayed out of reach. The same command resumes the run."""

    exit_code = 3


class HaltedError(FedwardenError):
    """The run cannot go on; the last certified model is kept."""

    exit_code = 4


class StorageError(FedwardenError):
    """Stored state is damaged, or cannot be written."""

    exit_code = 5


class PeerError(FedwardenError):
    """Another party broke the protocol; our state is unchanged."""
