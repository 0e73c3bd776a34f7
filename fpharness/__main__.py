from fpharness.cli.main import main

main()
