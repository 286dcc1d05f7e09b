"""The entry point for `python -m` and `torchrun -m`."""

from chirpwatch.training.cli import main

if __name__ == "__main__":
    main()
