"""Where state rests between steps, and how it meets the backend."""

from leanadam.placement.resident import Placement

__all__ = ["Placement"]
