"""A kit's state folder: the ledger in SQLite, beside the blob store."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedwarden.common.errors import SetupError, StorageError
from fedwarden.common.storage.blobs import BlobStore

FORMAT = 1  # Of the whole state folder. Stored as the database's user_version.
LEDGER = "ledger.db"


class DiskStore:
    """The state folder of a kit, open for writing."""

    def __init__(self, state: Path, database: sqlite3.Connection) -> None:
        self.blobs, self._database = BlobStore(state), database

    def write(self, name: str, content: bytes, durable: bool) -> None:
        self.blobs.write(name, content, durable)

    def append(self, height: int, certificate: bytes) -> None:
        with self._database:
            self._database.execute("INSERT INTO ledger VALUES (?, ?)", (height, certificate))
            self._database.execute("REPLACE INTO head VALUES (0, ?)", (height + 1,))


@contextmanager
def open_store(state: Path) -> Iterator[DiskStore]:
    """Open a state folder, which only one process may write at a time."""
    from filelock import FileLock, Timeout  # Readers such as `status` need not load it.

    try:
        state.mkdir(0o700, exist_ok=True)
        (state / LEDGER).touch(0o600)  # SQLite gives its side files the same mode.
        lock = FileLock(state / "lock", timeout=0, mode=0o600).acquire()
    except Timeout:
        raise SetupError(
            f"another process is using the kit {state.parent}; stop it first"
        ) from None
    except OSError as error:
        raise StorageError(f"cannot write in {state}: {error.strerror}") from None
    with lock, _database(state) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        database.executescript(
            "BEGIN; CREATE TABLE IF NOT EXISTS ledger (height INTEGER PRIMARY KEY, "
            "certificate BLOB NOT NULL); CREATE TABLE IF NOT EXISTS head (id INTEGER PRIMARY KEY, "
            f"entries INTEGER NOT NULL); PRAGMA user_version = {FORMAT}; COMMIT;"
        )
        yield DiskStore(state, database)


def read_ledger(state: Path, first: int = 0) -> list[bytes]:
    """The stored certificates from the `first` on, unverified. Safe while the run goes on."""
    if not (state / LEDGER).exists():
        return []
    with _database(state) as database:
        if not database.execute("SELECT name FROM sqlite_master").fetchone():
            return []
        # A chain that has lost its last entries is still a chain, so its length is kept too.
        (entries,) = database.execute("SELECT TOTAL(entries) FROM head").fetchone()
        rows = database.execute(
            "SELECT CAST(certificate AS BLOB) FROM ledger ORDER BY height LIMIT -1 OFFSET ?",
            [first],
        )
        certificates = [certificate or b"" for (certificate,) in rows]
        if (lost := entries - first - len(certificates)) > 0:
            raise sqlite3.DatabaseError(f"it has lost {lost:g} entries")
        return certificates


@contextmanager
def _database(state: Path) -> Iterator[sqlite3.Connection]:
    try:
        # The coordinator opens it on one thread and then writes only from another.
        with closing(sqlite3.connect(state / LEDGER, check_same_thread=False)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise StorageError(f"{state} has format {version}; upgrade fedwarden to open it")
            yield database
    except sqlite3.Error as error:
        raise StorageError(
            f"cannot use the ledger {state / LEDGER}: {error}. If the disk is full, free some "
            "space; if the file is damaged, restore it or copy another party's."
        ) from None
