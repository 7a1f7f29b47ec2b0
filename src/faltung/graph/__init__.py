"""Networks as graphs: their operators, and what can be derived from them for given sizes."""
