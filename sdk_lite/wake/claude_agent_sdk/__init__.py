"""Records the Claude Agent SDK from its stream of messages, and stops a halted agent's tool calls by its hooks."""

from wake.claude_agent_sdk.agent import WakeClaudeAgent

__all__ = ["WakeClaudeAgent"]
