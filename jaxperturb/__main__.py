from jaxperturb.cli.app import main

main()
