"""wake.toml. These modules stay quick to import, since every command loads them."""
