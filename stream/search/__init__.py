"""From whitened strain to candidates and their background."""
