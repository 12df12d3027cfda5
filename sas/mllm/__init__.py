"""Clients of multimodal large language models (MLLMs)."""
