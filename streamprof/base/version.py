"""The package's version, and those of the formats that it writes."""

__version__ = "0.1.0"

GENERATOR = f"streamprof {__version__}"
LOG_VERSION = 1
SNAPSHOT_VERSION = 1
TABLE_VERSION = 1
