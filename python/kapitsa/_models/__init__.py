"""What a checkpoint means: its layers, and which tensor goes where."""
