"""From strain to records: sources, the engine, sinks and the `chirpwatch` command."""
