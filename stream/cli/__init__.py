"""The `chirpwatch` command."""

import atexit
import gc


def main() -> None:
    """Run the `chirpwatch` command. A first run compiles kernels while it imports the rest."""
    from chirpwatch.kernels.precompile import start_precompiling

    start_precompiling()
    from chirpwatch.stream.cli import commands, console

    # Imported modules and compiled code are never garbage, and traversing them costs 0.5 s.
    gc.freeze()
    atexit.register(gc.freeze)
    console.run_app(commands.app)
