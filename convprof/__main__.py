from convprof.cli.main import main

main()
