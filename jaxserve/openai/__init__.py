"""OpenAI's requests and responses, as calls of the engine and its results. It knows no file and no transport."""
