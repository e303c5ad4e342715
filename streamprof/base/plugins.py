"""What other packages add through entry points."""

import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from streamprof.base.text import printable

READERS, HANDLERS = "streamprof.readers", "streamprof.handlers"


@cache
def load_plugins(group: str, fits: Callable[[Any], bool], wanted: str) -> dict[str, Any]:
    """By name. A broken one is passed over with a warning, so that it cannot stop all commands."""
    found = {}
    for point in sorted(entry_points(group=group), key=lambda point: point.name):
        try:
            plugin = point.load()
            if not fits(plugin):
                raise TypeError(f"it is not {wanted}")
            found[point.name] = plugin
        except Exception as error:
            cause = printable(f"the plugin {point.value} was not loaded: {error}")
            print(f"streamprof: warning: {cause}; repair or uninstall it", file=sys.stderr)
    return found
