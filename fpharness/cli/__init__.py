"""The command line: its options, and everything that fpharness prints.

Each command imports what it needs inside its body, so that ``--help`` does not load torch, and a command on a user's
script does not load the translation package.
"""
