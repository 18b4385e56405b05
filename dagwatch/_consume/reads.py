"""The former home of `ReadStatistics`."""

from .received_entry import ReadStatistics as Reads

__all__ = ["Reads"]
