"""Runs graphs: lowering to steps, memory planning and execution."""
