from fixserve_cli.main import main

main(prog_name="fixserve")
