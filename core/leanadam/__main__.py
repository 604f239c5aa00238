from leanadam.cli import main

main()
