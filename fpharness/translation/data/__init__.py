"""The data pipeline, from files of parallel text to batches of token ids."""
