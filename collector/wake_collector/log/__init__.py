"""The append-only log, in the C2SP tlog-tiles layout."""
