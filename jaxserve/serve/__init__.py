"""The HTTP server, with OpenAI's routes and SGLang's."""
