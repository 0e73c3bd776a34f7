"""The measurements behind docs/performance.md. Run them with scripts/benchmark."""
