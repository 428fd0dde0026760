"""A self-contained HTML report on one or more runs. `page` requires the `report` extra."""
