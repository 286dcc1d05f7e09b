"""Signal processing on the CPU or a CUDA GPU: arrays in, arrays out."""
