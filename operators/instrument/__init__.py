"""QUBIC's ten operators, and those that mix bands and choose pixels."""
