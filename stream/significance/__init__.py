"""From candidates to false-alarm rates, and to one trigger for each merger."""
