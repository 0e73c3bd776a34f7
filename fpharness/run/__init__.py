"""Recording a training run in a folder.

``journal.py`` and ``attempts.py`` write the files of every run, whether it comes from a script or a recipe. ``files/``
defines those files. The rest implements the public class ``Run``, which records a user's own training loop.
"""
