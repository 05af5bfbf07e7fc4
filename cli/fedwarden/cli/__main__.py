from fedwarden.cli.main import main

main()
