"""The collector: takes spans over OTLP, judges and signs them, and logs each once."""
