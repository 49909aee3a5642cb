"""Makes a halt reach AWS, by denying the sessions of agents' roles."""
