"""Sessions, each from a join until a leave or a fault, and the recovery between them."""
