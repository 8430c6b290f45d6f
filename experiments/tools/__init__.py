"""The experiments on tool calls: their data, their tests and the other methods."""
