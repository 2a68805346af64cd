"""The JSON APIs of OpenAI, Anthropic and llama.cpp, for the server and for batches."""
