"""A server: one shard of the tables and, in server 0, the job's coordinator."""

from psstrategy.server.options import ServerOptions
from psstrategy.server.process import EmbeddedServer, serve

__all__ = ["EmbeddedServer", "ServerOptions", "serve"]
