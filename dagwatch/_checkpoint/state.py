"""The former home of these names."""

from .position import SegmentState, State

__all__ = ["SegmentState", "State"]
