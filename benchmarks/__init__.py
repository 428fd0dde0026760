"""Performance measurements, one sub-package per subject. They are not installed."""
