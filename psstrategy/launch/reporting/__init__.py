"""What the launcher reports: status, console output, the plan and the final summary."""
