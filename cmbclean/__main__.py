from cmbclean.cli import main

main()
