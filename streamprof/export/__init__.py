"""Writers of other tools' formats, and of our own log."""
