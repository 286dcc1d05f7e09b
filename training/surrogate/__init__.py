"""Fitting the waveform surrogate of `models.surrogate` to SEOBNRv5EHM."""
