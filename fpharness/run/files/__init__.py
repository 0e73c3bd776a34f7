"""The files of a run folder, and the types that they are read into."""
