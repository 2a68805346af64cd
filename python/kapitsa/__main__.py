from kapitsa._cli.main import program

program()
