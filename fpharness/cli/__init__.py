"""The command line: its options, and everything that fpharness prints.

A command imports torch and the translation package inside its body. That keeps ``--help`` fast, and a command on a
user's script does not load the translation package.
"""
