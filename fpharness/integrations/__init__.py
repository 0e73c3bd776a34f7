"""Using the wrappers and ``Run`` inside the training loops of other libraries."""
