"""Back ends decide which host runs each process, and connect to the agent there."""
