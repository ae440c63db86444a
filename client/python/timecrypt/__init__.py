"""Encrypted, verified time series in a PostgreSQL that is not trusted, for pandas, Polars and Arrow."""

from ._database import Database, Written, connect
from ._errors import Error, Failed, Note, NotGranted, NotVerified, UsageError
from ._native import VERSION as __version__

__all__ = [
    "Database",
    "Error",
    "Failed",
    "NotGranted",
    "NotVerified",
    "Note",
    "UsageError",
    "Written",
    "__version__",
    "connect",
]
