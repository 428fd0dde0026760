"""Deletes rows from every checkpoint and export in a directory, so that none of their bytes remain.

`inventory` finds the files, `checkpoints` and `exports` rewrite them, and `command` runs the steps
in order under the directory's lease.
"""
