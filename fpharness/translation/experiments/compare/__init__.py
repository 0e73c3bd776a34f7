"""Comparing a translation recipe: each job runs ``fpharness train``. ``fpharness/compare/`` has the procedure."""
