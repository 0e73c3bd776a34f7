"""There is one parser per file format. Each turns bytes into numbered records, and does not choose the columns."""
