"""Where state rests between steps, and how it meets the backend. A placement never knows what the bytes mean."""

from __future__ import annotations

from leanadam.placement.auto import Auto
from leanadam.placement.device import Traffic
from leanadam.placement.disk import Disk
from leanadam.placement.host import Host
from leanadam.placement.resident import Placement
from leanadam.placement.swap import Swap
from leanadam.placement.updater import Updater

PLACEMENTS = {"device": Placement, "swap": Swap, "auto": Auto, "cpu": Host, "disk": Disk}

__all__ = ["PLACEMENTS", "Placement", "Traffic", "Updater"]
