"""Model files, translated to and from graphs."""
