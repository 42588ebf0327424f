from streamcca.cli.main import main

main()
