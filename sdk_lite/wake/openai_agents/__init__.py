"""Records the OpenAI Agents SDK, as one of its trace processors, and stops a halted agent's tool calls."""

from wake.openai_agents.processor import WakeProcessor, install

__all__ = ["WakeProcessor", "install"]
