"""Sample rates, the analyzed band and the sizes that all kernels share."""

SAMPLE_RATE = 2048
"""Hz. The sample rate of everything after the resampler."""

SAMPLES_PER_STEP = SAMPLE_RATE // 2
"""Strain is filtered in steps of half a second on the GPS grid."""

HIGH_FREQUENCY_CUTOFF = 512
"""Hz. Nothing above this is analyzed."""

SNR_SAMPLE_RATE = 2 * HIGH_FREQUENCY_CUTOFF
"""Hz. Complex SNR series are computed at half of this rate, and interpolated."""

SEGMENT_DURATION = 16
"""Seconds in a matched-filter segment. Filter responses are sampled on its frequency grid."""

STRAIN_SCALE = 1e21
"""Strain is multiplied by this on entry: unscaled, its square is zero in single precision."""
