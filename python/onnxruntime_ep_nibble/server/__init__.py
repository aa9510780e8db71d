"""OpenAI's HTTP API over the engine, which runs in a child process. docs/serving.md describes both."""
