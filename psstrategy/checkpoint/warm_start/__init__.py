"""Initial values for a new job's tables from another job's checkpoint or export (`--init-from`).

`source` opens the path, `matching` decides what each declared table takes from it, and `loading`
converts the stored rows to the declared table's layout.
"""
