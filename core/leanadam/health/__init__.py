"""What `optimizer.health()` reports: skipped steps, weights that are not finite, and the monitor's figures."""

from leanadam.health.monitor import Monitor
from leanadam.health.report import HealthReport, health_report
from leanadam.health.skips import Skips

__all__ = ["HealthReport", "Monitor", "Skips", "health_report"]
