"""One event's record: canonical bytes, redaction, signing and trust."""
