"""Training loops, in which every sample is trained once per epoch."""
