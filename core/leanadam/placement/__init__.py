"""Where state rests between steps, and how it meets the backend. A placement never knows what the bytes mean."""

from __future__ import annotations

from leanadam.placement.device import Traffic
from leanadam.placement.disk import Disk
from leanadam.placement.host import Host
from leanadam.placement.resident import Need, Placement
from leanadam.placement.settings import PlacementName, Settings
from leanadam.placement.swap import Swap

PLACEMENTS = {"device": Placement, "swap": Swap, "cpu": Host, "disk": Disk}

__all__ = ["PLACEMENTS", "Need", "Placement", "PlacementName", "Settings", "Traffic"]
