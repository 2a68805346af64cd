"""Writing grammars, and following them with llguidance."""
