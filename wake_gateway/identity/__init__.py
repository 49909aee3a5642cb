"""Who is calling, and who the gateway is."""
