"""The per-host parent of a job's processes, and the launcher's client for it."""
