"""Scripts that run in another tree or another environment, and so import nothing of the benchmark.

Each does one piece of work for each line that it reads, and writes a line of JSON about it.
"""
