"""Monitoring and restarting the processes of a running job."""
