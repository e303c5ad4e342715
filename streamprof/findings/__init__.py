"""What to change, one kind of finding to a module or package."""

# They read what the handlers of figures have reported.
FINDINGS = (
    "streamprof.findings.oom:OomHandler",
    "streamprof.findings.leaks.handler:LeakHandler",
    "streamprof.findings.held.handler:HeldHandler",
    "streamprof.findings.waste:WasteHandler",
    "streamprof.findings.diagnosis:Ranking",
)
