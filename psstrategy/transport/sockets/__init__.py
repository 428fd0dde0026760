"""The data socket, which carries the messages of one PushPull stream instead of gRPC.

A gRPC round trip wakes seven threads and copies each array several times. The data socket is a Unix
socket within a host and TCP otherwise. The gRPC stream stays open: it authenticates the worker,
negotiates the socket, detects a dead or frozen peer, and carries errors. When it ends, its data
socket is closed. Without a data socket, it carries the messages too.

In the stream's handshake the server sends two one-time tokens, and each side authenticates on the
socket with one of them. A TCP data socket has TLS if the job has.
"""
