"""From a model's name to an open native file: downloading, converting and caching."""
