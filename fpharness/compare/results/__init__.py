"""A comparison: its folder, its plan, whether its runs are paired, and what it comes to."""
