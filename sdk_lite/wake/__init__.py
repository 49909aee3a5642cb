"""Wake's SDK, and the vocabulary that it shares with the gateway and the collector."""
