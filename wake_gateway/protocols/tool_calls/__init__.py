"""Holds back the tool calls in a model's reply, and writes the reply again without those that are refused."""
