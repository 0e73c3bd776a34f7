"""One parser per file format. Each turns bytes into numbered records, and leaves the choice of columns to others."""
