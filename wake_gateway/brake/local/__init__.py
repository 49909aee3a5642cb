"""Local tools: those that a model asks for, and that the agent runs without passing a route."""
