"""Observations taken in parts: from disk under a limit on memory, or shared between MPI ranks."""
