"""Why a request for memory failed."""
