"""From raw strain to whitened strain."""
