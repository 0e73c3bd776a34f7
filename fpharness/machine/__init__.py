"""The machine that a run uses: its devices, memory, processes and signals."""
