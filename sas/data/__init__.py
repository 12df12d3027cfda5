"""Label spaces, samples, image decoding and dataset readers."""
