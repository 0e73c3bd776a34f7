"""The precision wrappers, and the tools that explain an overflow. Needs nothing but torch."""
