"""OpenAI's, Anthropic's and llama.cpp's APIs as JSON in and JSON out, for the server and for batches."""
