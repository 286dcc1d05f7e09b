"""From a merger's whitened strain to its chirp mass and eccentricity."""
