"""Side-by-side timing of Faltung and other engines. Nothing here computes for the library."""
