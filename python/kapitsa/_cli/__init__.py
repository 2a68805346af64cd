"""The `kapitsa` command. Text goes to stdout; progress and statistics go to stderr.

Each command that `main` lists is a module or a package. They share the other modules.
"""
