"""The PostgreSQL store, which workers on any number of machines can share."""

from pyharness.errors import UsageError

try:
    import psycopg  # noqa: F401
except ImportError:
    raise UsageError(
        'a PostgreSQL store needs psycopg: in pyharness\'s source folder, run pip install ".[postgres]"'
    ) from None

from pyharness.integrations.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
