"""gRPC: typed methods, channels, the server, status codes, and arrays as chunks."""
