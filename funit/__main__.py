"""`python -m funit`, which is also how `accelerate launch -m` and `torchrun -m` start it."""

from funit.cli import main

if __name__ == "__main__":
    main(prog_name="funit")
