"""The gateway: it identifies each caller, applies the brake, and records what passes."""
