"""The ways in which models write tool calls. Each file has one, with its reader and its grammar."""
