"""The sandboxes in which workflow scripts run."""
