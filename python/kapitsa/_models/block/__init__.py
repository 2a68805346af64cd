"""Trained drafters: the block drafters, EAGLE-3 and Gemma 4's assistant."""
