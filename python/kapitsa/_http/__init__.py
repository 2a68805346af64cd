"""The HTTP server. Only this package imports FastAPI and uvicorn."""
