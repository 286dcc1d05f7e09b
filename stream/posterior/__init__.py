"""Joint posterior samples of a merger. See docs/posterior.md."""
