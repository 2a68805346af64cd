"""Between conversations and tokens: prompts, replies and grammars."""
