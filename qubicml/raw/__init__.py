"""The telescope's own files: QubicStudio's folders and qubicpack's level 1."""
