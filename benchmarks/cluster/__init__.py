"""Jobs across several hosts, made of Linux namespaces."""
