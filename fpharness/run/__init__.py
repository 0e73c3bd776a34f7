"""The run folder: its checkpoints, events and summary, and the Translator that opens it."""
