"""Reasoning and tool calls in a model's output: their formats, their parser, and grammars that enforce calls."""
