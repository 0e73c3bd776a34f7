"""Scripts that run with another Python or another fpharness, and so cannot import the rest of the benchmarks.

For each line on its standard input, a script does one turn of work and replies with a line of JSON.
"""
