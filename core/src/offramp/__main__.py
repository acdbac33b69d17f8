"""`python -m offramp` is the `offramp` command."""

from offramp._tools.cli import main

if __name__ == "__main__":
    main(prog_name="offramp")
