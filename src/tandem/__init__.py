"""Tandem: an LLM inference engine and server."""
