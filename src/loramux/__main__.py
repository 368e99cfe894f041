from loramux.app.cli.main import main

main()
