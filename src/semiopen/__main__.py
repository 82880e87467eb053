from semiopen.cli import main

main(prog_name="semiopen")
