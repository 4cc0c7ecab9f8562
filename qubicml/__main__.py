from qubicml.cli import main

main()
