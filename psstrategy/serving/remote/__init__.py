"""A reader as sharded, read-only servers, and their client."""
