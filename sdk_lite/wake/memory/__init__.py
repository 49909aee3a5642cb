"""The memory adapter: it labels what agents write, links what they read, and keeps to the brake's quarantines."""

from wake.memory.access import MemoryLocked, MemoryQuarantined, MemoryRefused
from wake.memory.adapter import Memory

__all__ = ["Memory", "MemoryLocked", "MemoryQuarantined", "MemoryRefused"]
