"""The work behind ``compare``, ``advise``, ``evaluate``, ``replay`` and ``reproduce`` for translation runs."""
