"""A database for what a long run would otherwise hold in memory."""

import sqlite3

from convprof.errors import InputError


class ScratchDatabase:
    """For one thread at a time."""

    def __init__(self, *schema: str) -> None:
        # With no name, SQLite keeps 2 MB in memory and the rest in a file that goes when the process does.
        self._connection = sqlite3.connect("", check_same_thread=False)
        for statement in schema:
            self.execute(statement)

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._connection.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot keep the run's index ({error}); free some space, or set TMPDIR") from None

    def close(self) -> None:
        self._connection.close()
