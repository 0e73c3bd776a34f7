"""Recording a training run in a folder.

``journal.py`` and ``attempts.py`` write every run, both a script's and a recipe's, and ``files/`` defines what they
write. The rest is ``Run``, the public class, and what it needs to follow a training loop that it does not control.
"""
