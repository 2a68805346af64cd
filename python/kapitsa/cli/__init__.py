"""The `kapitsa` command. Text goes to stdout; progress and statistics go to stderr."""
