"""Comparing arms: their jobs, statistics and verdicts, and the report."""
